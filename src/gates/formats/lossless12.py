"""`lossless12`: every bit of a bf16 weight, in about 12.

The low byte is kept as it is. The high byte holds the sign and the top 7 bits of the exponent, and those 7
bits nearly always lie in a window of 8 values that ends at the row's largest. So a nibble holds the sign and
an offset in that window. A weight below the window also needs its drop: how many windows lower it lies.
Drops are kept only for the few groups of weights that have one.
"""

import functools
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gates.formats.base import Weight, pack_nibbles, pad, unpack_nibbles
from gates.formats.packing import (
    LANES,
    UNIT,
    Packed,
    StackPlanes,
    byte_chunks,
    nibble_chunk,
    row_pairs,
    unit_bytes,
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
        low, high = both[:, 0::2].contiguous(), both[:, 1::2].contiguous()
        exponents = high & 0x7F
        tops = exponents.amax(1, keepdim=True).clamp(min=WINDOW - 1)
        depths = tops - exponents
        pairs = pad((high >> 4 & 8) | (~depths & 7), columns=2).view(torch.int16)
        nibbles = (pairs | pairs >> 4).to(torch.uint8)  # `pack_nibbles`, without its slow strides
        drops = pad(depths >> 3, columns=GROUP).view(-1, GROUP)
        dropped = _any(drops).nonzero().flatten()
        return cls(low, nibbles, tops - (WINDOW - 1), dropped.int(), pack_nibbles(drops[dropped]))

    def drops(self) -> Tensor:
        """[out, in] uint8."""
        return unpack_nibbles(_scattered(self, self.group_drops), self.shape[1])

    def to_bf16(self) -> Tensor:
        nibbles = unpack_nibbles(self.nibbles, self.shape[1])
        high = (nibbles >> 3 << 7) | (self.bases + (nibbles & 7) - WINDOW * self.drops())
        return torch.stack((self.low, high), dim=2).flatten(1).view(torch.bfloat16)

    def dequantize(self) -> Tensor:
        return self.to_bf16().float()

    @staticmethod
    def pack(stack: StackPlanes) -> Packed:
        drops = nibble_chunk(stack(_drops)).unflatten(2, (LANES, -1))  # [tiles, units, lane, 16]
        listed = _any(drops)
        side = torch.cat((drops[listed], drops.new_zeros(1, 16)))  # never empty
        counts = listed.sum(2)
        masks = (listed.long() << torch.arange(LANES, device=listed.device)).sum(2)
        starts = counts.flatten().cumsum(0).view_as(counts) - counts
        del drops, listed
        low = byte_chunks(stack(lambda w: unit_bytes(w.low)))
        data = torch.cat((low, nibble_chunk(stack(_signs_and_offsets))), dim=2)
        return Packed(data, row_pairs(stack(lambda w: w.bases)), masks | starts << 32, side)


def _any(values: Tensor) -> Tensor:
    """Over the last dimension, of a few times 8 bytes. Torch reduces such short rows slowly."""
    return functools.reduce(torch.bitwise_or, values.view(torch.int64).unbind(-1)) != 0


def _scattered(weight: Lossless12, groups: Tensor) -> Tensor:
    """[out, in / 2] in whole groups: `groups` in the places of those with a drop, and zeros elsewhere."""
    rows, columns = weight.shape
    plane = groups.new_zeros(rows * -(-columns // GROUP), GROUP // 2)
    plane[weight.dropped] = groups
    return plane.view(rows, -1)


@functools.cache
def _spreads(device: torch.device) -> tuple[Tensor, Tensor]:
    """[65536] int32 each: where the bits of a word's first four nibbles go, and those of its last four."""
    halves = torch.arange(1 << 16, device=device)[:, None]
    four = (halves >> torch.arange(0, 16, 4, device=device) & 15).to(torch.uint8)
    first, last = (four & 8) << 4 | four & 7, four & 8 | (four.roll(-1, dims=1) & 7) << 4
    return first.view(torch.int32).flatten(), last.view(torch.int32).flatten()


def _signs_and_offsets(weight: Lossless12) -> Tensor:
    """The mask 0x87 takes a word's first four from it, and the last four from it rotated left by 4 bits."""
    words = pad(weight.nibbles, columns=UNIT // 2).view(torch.int32).flatten()
    first, last = _spreads(words.device)
    spread = first.index_select(0, words & 0xFFFF) | last.index_select(0, words >> 16 & 0xFFFF)
    return spread.view(torch.uint8).view(weight.shape[0], -1)


def _drops(weight: Lossless12) -> Tensor:
    first, last = unpack_nibbles(weight.group_drops, GROUP).unflatten(1, (-1, 8)).chunk(2, dim=2)
    return pad(_scattered(weight, (first | last << 4).flatten(1)), columns=UNIT // 2)
