"""A tensor of an APR file: in one of ggml's types, or in one of its own two."""

import math
from dataclasses import dataclass, replace
from typing import Self

import gguf
import numpy as np

from gates.checkpoint.gguf.tensor import GROUP, GgufTensor
from gates.formats.inputs import UNROUNDED, InputScheme

Q4, Q8 = "APR_Q4", "APR_Q8"
TYPES = {0: "F32", 1: "F16", 30: "BF16", 12: "Q4_K", 14: "Q6_K", 128: Q4, 129: Q8, 8: Q4, 9: Q8}
"""Those that a model's weights may have. 8 and 9 are in older files."""
_Q4_BYTES, _Q8_SCALE_BYTES = 18, 4


def byte_counts(dtype: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The sizes that such a tensor may have: with each row padded to whole blocks, or only the last."""
    count = math.prod(shape)
    if dtype == Q8:
        return (_Q8_SCALE_BYTES + count,)
    block, size = _block(dtype)
    run_on = -(-count // block) * size
    return (run_on,) if dtype == Q4 else (count // shape[-1] * -(-shape[-1] // block) * size, run_on)


def _block(dtype: str) -> tuple[int, int]:
    """Its values and its bytes."""
    return (GROUP, _Q4_BYTES) if dtype == Q4 else gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]


@dataclass(frozen=True, eq=False)
class AprTensor(GgufTensor):
    """Its `data` is flat bytes."""

    skipped: int = 0
    """The values of its first block that belong to an earlier row."""
    run_on: bool = False
    """Its blocks are known to run on from row to row, whatever its size suggests."""

    @property
    def label(self) -> str:
        return self.dtype.lower() if self.dtype in (Q4, Q8) else super().label

    @property
    def width(self) -> int | None:
        if self.dtype == Q4:  # Its blocks run on from one row into the next.
            return None if self.shape[-1] % GROUP else 4
        return 8 if self.dtype == Q8 else None

    @property
    def inputs(self) -> InputScheme:
        """APR's own two types have no kernel in ggml, and define no rounding of inputs."""
        return UNROUNDED if self.dtype in (Q4, Q8) else super().inputs

    def rows(self, rows: range) -> Self:
        shape, columns = (len(rows), self.shape[-1]), self.shape[-1]
        if shape == self.shape:
            return self
        if self.dtype == Q8:
            scale, codes = np.split(self.data, [_Q8_SCALE_BYTES])
            codes = codes[rows.start * columns : rows.stop * columns]
            return replace(self, shape=shape, data=np.concatenate((scale, codes)))
        block, size = _block(self.dtype)
        step = -(-columns // block) * block if self._padded() else columns
        first, skipped = divmod(rows.start * step, block)
        data = self.data[first * size : -(-rows.stop * step // block) * size]
        return replace(self, shape=shape, data=data, skipped=skipped, run_on=not self._padded())

    def integers(self) -> tuple[np.ndarray, np.ndarray, int | None]:
        codes, scales = self._blocks()
        if self.dtype == Q8:
            return codes.reshape(self.shape), scales.repeat(self.shape[0], axis=0), None
        return codes.reshape(self.shape), scales.reshape(self.shape[0], -1), GROUP

    def _blocks(self) -> tuple[np.ndarray, np.ndarray]:
        """[blocks, its values] unsigned codes, and [blocks, 1] scales. At 8 bits all is one block."""
        if self.dtype == Q8:
            scale, body = np.split(self.data[None], [_Q8_SCALE_BYTES], axis=1)
            return body ^ 0x80, scale.copy().view(np.float32)
        scales, body = np.split(self.data.reshape(-1, _Q4_BYTES), [2], axis=1)
        return np.stack((body & 15, body >> 4), axis=2).reshape(-1, GROUP), scales.copy().view(np.float16)

    def _padded(self) -> bool:
        """Whether each row starts a block."""
        by_row = len(self.data) == byte_counts(self.dtype, self.shape)[0]
        return by_row and self.dtype not in (Q4, Q8) and not self.run_on

    def _decoded(self) -> np.ndarray:
        count, columns = math.prod(self.shape), self.shape[-1]
        if self._padded():
            kind = gguf.GGMLQuantizationType[self.dtype]
            return gguf.dequantize(self.data.reshape(count // columns, -1), kind)[:, :columns]
        if self.dtype in (Q4, Q8):
            codes, scales = self._blocks()
            values = (codes.astype(np.float32) - (8 if self.dtype == Q4 else 128)) * scales
        else:
            values = super()._decoded()
        return values.ravel()[self.skipped : self.skipped + count]
