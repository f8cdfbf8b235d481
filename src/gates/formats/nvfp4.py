"""`nvfp4`: E2M1, with an E4M3 scale for each 16 weights and an fp32 scale for the tensor."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gates.formats.base import (
    E4M3_MAX,
    Weight,
    block_amax,
    pack_nibbles,
    pad,
    scale_for,
    slabs,
    spread,
    to_e4m3,
    unpack_nibbles,
)
from gates.formats.packing import Packed, StackPlanes, nibble_chunk, row_pairs, unit_words
from gates.formats.registry import FOUR_BIT_ERROR

GROUP = 16
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = E2M1_VALUES[-1]

CODE_BITS = (
    *((6, 7, 8, 15), (22, 23, 24, 31)),
    *((9, 10, 11, 18), (25, 26, 27, 2)),
    *((12, 13, 14, 21), (28, 29, 30, 5)),
    *((3, 4, 0, 1), (19, 20, 16, 17)),
)
"""For each of a packed word's 8 columns, where its code's bits lie, from the lowest to the sign.

A pair of bf16 needs them where the first two have them. The kernel gets the others there in one or two steps.
"""


def to_e2m1(values: Tensor) -> Tensor:
    """Round to the nearest code, and to the even one on a tie."""
    size = values.abs()
    codes = (values < 0).to(torch.uint8) << 3
    for below in range(len(E2M1_VALUES) - 1):
        middle = (E2M1_VALUES[below] + E2M1_VALUES[below + 1]) / 2
        codes += size >= middle if below % 2 else size > middle
    return codes


def from_e2m1(packed: Tensor, columns: int) -> Tensor:
    sizes = torch.tensor(E2M1_VALUES, device=packed.device)
    return torch.cat((sizes, -sizes))[unpack_nibbles(packed, columns).int()]


@dataclass(frozen=True, eq=False)
class Nvfp4(Weight):
    name = "nvfp4"
    bits = 4.5
    error = FOUR_BIT_ERROR

    codes: Tensor  # [out, ceil(in / 2)] uint8, the even column in the low nibble
    scales: Tensor  # [out, ceil(in / 16)] E4M3
    tensor_scale: Tensor  # [] fp32, a multiplier. In a stack of experts, [out, 1].
    columns: int

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        return cls.quantize_within(weight, weight.abs().max())

    @classmethod
    def quantize_slabs(cls, weight: Tensor) -> list[Self]:
        tensor_amax = torch.stack([slab.abs().max() for slab in slabs(weight)]).max()
        return [cls.quantize_within(slab, tensor_amax) for slab in slabs(weight)]

    @classmethod
    def quantize_within(cls, weight: Tensor, tensor_amax: Tensor) -> Self:
        """Some rows of a matrix whose largest weight is `tensor_amax`."""
        columns = weight.shape[1]
        amax = block_amax(weight, GROUP)
        tensor_scale = scale_for(tensor_amax, E2M1_MAX * E4M3_MAX)
        scales = to_e4m3(amax / (E2M1_MAX * tensor_scale))
        scales = torch.where(scales.float() > 0, scales.float(), 1.0).to(scales.dtype)
        steps = spread(scales.float() * tensor_scale, columns, GROUP)
        return cls(pack_nibbles(to_e2m1(weight / steps)), scales, tensor_scale, columns)

    def dequantize(self) -> Tensor:
        values = from_e2m1(self.codes, self.columns)
        return values * spread(self.scales.float() * self.tensor_scale, self.columns, GROUP)

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.columns

    @staticmethod
    def pack(stack: StackPlanes) -> Packed:
        codes = nibble_chunk(stack(lambda w: scattered(unit_words(w.codes, w))))
        scales = stack(lambda w: pad(w.scales.view(torch.uint8), columns=4))
        split = scales.view(len(codes), 2, 8, -1, 2, 2)  # tile, row, g, unit, half, t / 2
        data = torch.cat((codes, split.permute(0, 3, 2, 5, 1, 4).flatten(2)), dim=2)
        return Packed(data, row_pairs(stack(lambda w: w.tensor_scale.expand(w.shape[0], 1))))


def scattered(words: Tensor) -> Tensor:
    """[rows, words, 8] codes -> [rows, 4 × words] bytes, with each bit at its place in `CODE_BITS`."""
    bits = torch.arange(16)[:, None] >> torch.arange(4) & 1
    tables = (bits << torch.tensor(CODE_BITS)[:, None]).sum(2).int().to(words.device)  # [column, code]
    placed = torch.zeros_like(words[..., 0], dtype=torch.int32)
    for table, codes in zip(tables, words.unbind(2), strict=True):
        placed |= table[codes.int()]
    return placed.view(torch.uint8)
