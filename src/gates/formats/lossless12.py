"""`lossless12`: every bit of a bf16 weight, in about 12.

The low byte is kept as it is. The high byte holds the sign and the top 7 bits of the exponent, and those 7
bits nearly always lie in a window of 8 values that ends at the row's largest. So a nibble holds the sign and
an offset in that window. A weight below the window also needs its drop: how many windows lower it lies.
Drops are kept only for the few groups of weights that have one.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gates.formats.base import Weight, pack_nibbles, pad, unpack_nibbles
from gates.formats.packing import (
    LANES,
    UNIT,
    Packed,
    Stack,
    byte_chunks,
    nibble_chunk,
    row_pairs,
    unit_bytes,
    unit_words,
)
from gates.formats.registry import BF16_ERROR

WINDOW = 8
GROUP = 32


@dataclass(frozen=True, eq=False)
class Lossless12(Weight):
    name = "lossless12"
    bits = 12.1
    error = BF16_ERROR
    lossless = True

    low: Tensor  # [out, in] uint8
    nibbles: Tensor  # [out, ceil(in / 2)] uint8: the sign in bit 3, the offset below it
    bases: Tensor  # [out, 1] uint8: where each row's window starts
    dropped: Tensor  # [groups with a drop] int32: their places among all groups, row by row
    group_drops: Tensor  # [groups with a drop, GROUP / 2] uint8, a nibble each

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        both = weight.to(torch.bfloat16).contiguous().view(torch.uint8)
        low, high = both[:, 0::2].contiguous(), both[:, 1::2]
        exponents = high & 0x7F
        tops = exponents.amax(1, keepdim=True).clamp(min=WINDOW - 1)
        depths = tops - exponents
        nibbles = (high >> 7 << 3) | (WINDOW - 1 - (depths & 7))
        drops = pack_nibbles(pad(depths >> 3, columns=GROUP)).reshape(-1, GROUP // 2)
        dropped = drops.amax(1).nonzero().flatten()
        return cls(low, pack_nibbles(nibbles), tops - (WINDOW - 1), dropped.int(), drops[dropped])

    def drops(self) -> Tensor:
        """[out, in] uint8."""
        rows, columns = self.shape
        drops = self.low.new_zeros(rows * -(-columns // GROUP), GROUP // 2)
        drops[self.dropped] = self.group_drops
        return unpack_nibbles(drops.view(rows, -1), columns)

    def to_bf16(self) -> Tensor:
        nibbles = unpack_nibbles(self.nibbles, self.shape[1])
        high = (nibbles >> 3 << 7) | (self.bases + (nibbles & 7) - WINDOW * self.drops())
        return torch.stack((self.low, high), dim=2).flatten(1).view(torch.bfloat16)

    def dequantize(self) -> Tensor:
        return self.to_bf16().float()

    @staticmethod
    def pack(stack: Stack) -> Packed:
        drops = nibble_chunk(stack(_drops)).unflatten(2, (LANES, -1))  # [tiles, units, lane, 16]
        listed = drops.amax(3) > 0
        side = torch.cat((drops[listed], drops.new_zeros(1, 16)))  # never empty
        counts = listed.sum(2)
        masks = torch.zeros_like(counts)
        for lane in range(LANES):
            masks |= listed[:, :, lane].long() << lane
        starts = counts.flatten().cumsum(0).view_as(counts) - counts
        del drops, listed
        low = byte_chunks(stack(lambda w: unit_bytes(w.low)))
        data = torch.cat((low, nibble_chunk(stack(_signs_and_offsets))), dim=2)
        return Packed(data, row_pairs(stack(lambda w: w.bases)), masks | starts << 32, side)


def _signs_and_offsets(weight: Lossless12) -> Tensor:
    """The mask 0x87 takes a word's first four from it, and the last four from it rotated left by 4 bits."""
    first, last = unit_words(weight.nibbles, weight).chunk(2, dim=2)
    return ((first & 8) << 4 | first & 7 | last & 8 | (last.roll(-1, dims=2) & 7) << 4).flatten(1)


def _drops(weight: Lossless12) -> Tensor:
    first, last = pad(weight.drops(), columns=UNIT).unflatten(1, (-1, 8)).chunk(2, dim=2)
    return (first | last << 4).flatten(1)
