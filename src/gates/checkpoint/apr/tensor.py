"""A tensor of an APR file: in one of ggml's types, or in one of its own two."""

import math

import gguf
import numpy as np

from gates.checkpoint.gguf.tensor import GROUP, GgufTensor

Q4, Q8 = "APR_Q4", "APR_Q8"
TYPES = {0: "F32", 1: "F16", 30: "BF16", 12: "Q4_K", 14: "Q6_K", 128: Q4, 129: Q8, 8: Q4, 9: Q8}
"""Those that a model's weights may have. 8 and 9 are in older files."""
_Q4_BYTES, _Q8_SCALE_BYTES = 18, 4


def byte_counts(dtype: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The sizes that such a tensor may have: with each row padded to whole blocks, or only the last."""
    count = math.prod(shape)
    if dtype == Q8:
        return (_Q8_SCALE_BYTES + count,)
    if dtype == Q4:
        return (-(-count // GROUP) * _Q4_BYTES,)
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
    return count // shape[-1] * -(-shape[-1] // block) * size, -(-count // block) * size


class AprTensor(GgufTensor):
    """Its `data` is flat bytes."""

    @property
    def label(self) -> str:
        return self.dtype.lower() if self.dtype in (Q4, Q8) else super().label

    @property
    def width(self) -> int | None:
        if self.dtype == Q4:  # Its blocks run on from one row into the next.
            return None if self.shape[-1] % GROUP else 4
        return 8 if self.dtype == Q8 else None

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

    def _decoded(self) -> np.ndarray:
        count, columns = math.prod(self.shape), self.shape[-1]
        if self.dtype in (Q4, Q8):
            codes, scales = self._blocks()
            return ((codes.astype(np.float32) - (8 if self.dtype == Q4 else 128)) * scales).ravel()[:count]
        by_row = len(self.data) == byte_counts(self.dtype, self.shape)[0]
        kind = gguf.GGMLQuantizationType[self.dtype]
        if by_row:
            return gguf.dequantize(self.data.reshape(count // columns, -1), kind)[:, :columns]
        return gguf.dequantize(self.data, kind)[:count]
