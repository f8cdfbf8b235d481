"""A tensor in one of ggml's types, as a view of its file."""

import math
from dataclasses import dataclass, replace
from typing import Self

import gguf
import numpy as np

from gates.checkpoint.tensors import FLOATS
from gates.formats.inputs import Q8_0, Q8_K, UNROUNDED, InputScheme

GROUP = 32
_WIDTHS = {"Q8_0": 8, "Q4_0": 4}


@dataclass(frozen=True, eq=False)
class GgufTensor:
    dtype: str
    """As ggml spells it, such as `F16` or `Q4_K`."""
    shape: tuple[int, ...]
    """In torch's order."""
    data: np.ndarray

    @property
    def label(self) -> str:
        """The format in which it runs, as reports name it."""
        return "bf16" if self.dtype in FLOATS else f"gguf_{self.dtype.lower()}"

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    @property
    def bits(self) -> float:
        """A weight's share of the file."""
        return 8 * self.nbytes / math.prod(self.shape)

    @property
    def block(self) -> tuple[int, int]:
        """A block's values and bytes, for one of ggml's own types."""
        return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.dtype]]

    @property
    def width(self) -> int | None:
        """A code's bits, where the kernels read its codes."""
        return _WIDTHS.get(self.dtype)

    @property
    def inputs(self) -> InputScheme:
        """How ggml's CPU kernels round the input of a product with this matrix.

        Types with blocks of 256 weights take Q8_K, and the others Q8_0. Q4_1 and Q5_1 take Q8_1, which has
        the codes and the scale of Q8_0.
        """
        if self.dtype in FLOATS:
            return UNROUNDED
        return Q8_K if self.block[0] == Q8_K.group else Q8_0

    def rows(self, rows: range) -> Self:
        """A view of some rows as a matrix. Those of a stack are counted through all its matrices."""
        data = self.data.reshape(math.prod(self.shape[:-1]), -1)[rows.start : rows.stop]
        return replace(self, shape=(len(rows), self.shape[-1]), data=data)

    def integers(self) -> tuple[np.ndarray, np.ndarray, int | None]:
        """New arrays of [out, in] unsigned codes and [out, groups] scales, and a group's columns."""
        blocks = self.data.reshape(self.shape[0], self.shape[1] // GROUP, -1)
        scales, body = blocks[..., :2].copy().view(np.float16)[..., 0], blocks[..., 2:]
        codes = body ^ 0x80 if self.width == 8 else np.concatenate((body & 15, body >> 4), axis=2)
        return codes.reshape(self.shape), scales, GROUP

    def values(self) -> np.ndarray:
        """A new fp32 array."""
        with np.errstate(all="ignore"):  # The caller names a scale that is not finite.
            values = self._decoded()
        return np.array(values, copy=np.may_share_memory(values, self.data) or None).reshape(self.shape)

    def _decoded(self) -> np.ndarray:
        return gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.dtype])
