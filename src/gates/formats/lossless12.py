"""`lossless12`: every bit of a bf16 weight, in about 12.

The low byte is kept as it is. The high byte holds the sign and the top 7 bits of the exponent, and those 7
bits nearly always lie in a window of 8 values that ends at the row's largest. So a nibble holds the sign
and the offset in that window. The few weights outside it are listed apart.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gates.formats.base import Weight, matrix_shape, pack_nibbles, unpack_nibbles

WINDOW = 8


@dataclass(frozen=True, eq=False)
class Lossless12(Weight):
    name = "lossless12"
    bits = 12.1

    low: Tensor  # [out, in] uint8
    nibbles: Tensor  # [out, ceil(in / 2)] uint8: the sign in bit 3, the offset below it
    bases: Tensor  # [out, 1] uint8: where each row's window starts
    outlier_places: Tensor  # [outliers, 2] int32: row and column
    outlier_high: Tensor  # [outliers] uint8

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        both = weight.to(torch.bfloat16).contiguous().view(torch.uint8)
        low, high = both[:, 0::2].contiguous(), both[:, 1::2]
        exponents = high & 0x7F
        bases = exponents.amax(1, keepdim=True).clamp(min=WINDOW - 1) - (WINDOW - 1)
        outside = exponents < bases
        nibbles = (high >> 7 << 3) | (torch.maximum(exponents, bases) - bases)
        return cls(low, pack_nibbles(nibbles), bases, outside.nonzero().int(), high[outside])

    def high_bytes(self) -> Tensor:
        nibbles = unpack_nibbles(self.nibbles, self.shape[1])
        high = (nibbles >> 3 << 7) | ((nibbles & 7) + self.bases)
        high[self.outlier_places.unbind(1)] = self.outlier_high
        return high

    def to_bf16(self) -> Tensor:
        return torch.stack((self.low, self.high_bytes()), dim=2).flatten(1).view(torch.bfloat16)

    def dequantize(self) -> Tensor:
        return self.to_bf16().float()

    @property
    def shape(self) -> tuple[int, int]:
        return matrix_shape(self.low)
