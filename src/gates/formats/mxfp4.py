"""`mxfp4`: E2M1, with a power of two as the scale of each 32 weights."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gates.formats.base import Weight, block_amax, pack_nibbles, pad, spread
from gates.formats.nvfp4 import from_e2m1, scattered, to_e2m1
from gates.formats.packing import Packed, StackPlanes, nibble_chunk, row_pairs, unit_words
from gates.formats.registry import FOUR_BIT_ERROR

GROUP = 32
_LARGEST_EXPONENT = 252  # with which 6 is still finite


@dataclass(frozen=True, eq=False)
class Mxfp4(Weight):
    name = "mxfp4"
    bits = 4.25
    error = FOUR_BIT_ERROR

    codes: Tensor  # [out, ceil(in / 2)] uint8, the even column in the low nibble
    exponents: Tensor  # [out, ceil(in / 32)] uint8: a scale is 2 ** (exponent - 127)
    columns: int

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        """A group's largest weight, over its scale, is at least 3.5 and below 7."""
        columns = weight.shape[1]
        rounded = block_amax(weight, GROUP).view(torch.int32) + (1 << 21) >> 23  # up from 1.75
        exponents = (rounded - 2).clamp(0, _LARGEST_EXPONENT).to(torch.uint8)
        codes = to_e2m1(weight / spread(_scales(exponents), columns, GROUP))
        return cls(pack_nibbles(codes), exponents, columns)

    def dequantize(self) -> Tensor:
        return from_e2m1(self.codes, self.columns) * spread(_scales(self.exponents), self.columns, GROUP)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.columns

    @staticmethod
    def pack(stack: StackPlanes) -> Packed:
        codes = nibble_chunk(stack(lambda w: scattered(unit_words(w.codes, w))))
        exponents = stack(lambda w: pad(w.exponents, columns=2))
        largest = exponents.amax(1, keepdim=True)
        relative = (127 + 126 + exponents.short() - largest).clamp(min=0).to(torch.uint8)
        split = relative.view(len(codes), 2, 8, -1, 2)  # tile, row, g, unit, half
        data = torch.cat((codes, split.permute(0, 3, 2, 4, 1).flatten(2)), dim=2)
        return Packed(data, row_pairs(_scales(largest)))


def _scales(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()
