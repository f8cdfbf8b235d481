"""The decode kernel's layout, of which each format's `pack` is made. `operands.cuh` is the other half.

A tile is 16 rows, and a unit is 64 columns of a tile. Lane `4 g + t` of a warp owns rows `g` and `g + 8`,
and in each half of the unit the 8 columns from `8 t`. A unit's bytes are chunks of 16 for each lane in turn,
so that a warp's loads are coalesced. In a gated matrix, a tile is 8 gate rows and the matching 8 up rows.

bf16 alone keeps its natural layout, which the same loads can read: so cuBLAS, the decode kernel and a tied
embedding all share one copy.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gates.formats.base import Weight, join_rows, pack_nibbles, pad, unpack_nibbles
from gates.formats.bf16 import Bf16

TILE = 16
HALF_TILE = 8
UNIT = 64
LANES = 32

Parts = Sequence[Sequence[Weight]]
"""Matrices to stack along `out`, each as slabs of its rows."""

StackPlanes = Callable[[Callable[[Any], Tensor]], Tensor]
"""Takes a [rows, width] plane from every slab, and stacks the planes in whole tiles."""


class Packed(NamedTuple):
    data: Tensor  # [tiles, units, bytes] uint8, or [out, in] bf16 padded to whole units
    row_values: Tensor | None = None  # [tiles, 8, 2] fp32: a scale or a base for each row
    block_values: Tensor | None = None  # scales of groups of columns, or the headers of the side table
    side: Tensor | None = None  # drops, or what zero points add


def can_fuse(parts: Parts) -> bool:
    """Whether one launch can multiply all parts."""
    straddles = any(row_count(part) % part[0].fused_rows for part in parts[:-1])
    return len({(part[0].name, part[0].reader) for part in parts}) == 1 and not straddles


def row_count(part: Sequence[Weight]) -> int:
    return sum(slab.shape[0] for slab in part)


def tile_count(out: int, gated: bool) -> int:
    return -(-out // 2 // HALF_TILE) if gated else -(-out // TILE)


def unit_bytes(plane: Tensor) -> Tensor:
    return pad(plane.view(torch.uint8), columns=UNIT)


def unit_words(nibbles: Tensor, weight: Weight, fill: int = 0) -> Tensor:
    """Packed nibbles -> [rows, words, 8], a nibble each, in whole units."""
    return (pad(unpack_nibbles(nibbles, weight.shape[1]) ^ fill, columns=UNIT) ^ fill).unflatten(1, (-1, 8))


def paired(words: Tensor) -> Tensor:
    """Put neighbouring columns 16 bits apart, so that one mask takes both halves of a bf16 pair."""
    return pack_nibbles(words.unflatten(2, (4, 2)).mT.flatten(1))


def byte_chunks(plane: Tensor) -> Tensor:
    """[rows, columns] -> [tiles, units, 1024]: a chunk for each of a lane's two rows."""
    split = plane.view(torch.int64).view(len(plane) // TILE, 2, 8, -1, 2, 4)  # tile, row, g, unit, half, t
    return split.permute(0, 3, 1, 2, 5, 4).flatten(2).view(plane.dtype)


def nibble_chunk(plane: Tensor) -> Tensor:
    """[rows, columns / 2] -> [tiles, units, 512]: a 32-bit word for each row and half of a lane."""
    split = plane.view(torch.int32).view(len(plane) // TILE, 2, 8, -1, 2, 4)  # tile, row, g, unit, half, t
    return split.permute(0, 3, 2, 5, 1, 4).flatten(2).view(plane.dtype)


def row_pairs(plane: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """[rows, blocks] -> [tiles, blocks, 8, 2]: the values of a lane's two rows side by side."""
    return plane.to(dtype).view(len(plane) // TILE, 2, 8, -1).permute(0, 3, 2, 1).contiguous()


def pack(parts: Parts, gated: bool) -> Packed:
    def natural(plane: Callable[[Any], Tensor]) -> Tensor:
        return join_rows([plane(slab) for part in parts for slab in part])

    def stack(plane: Callable[[Any], Tensor]) -> Tensor:
        if not gated:
            return pad(natural(plane), rows=TILE)
        halves = [pad(join_rows([plane(slab) for slab in part]), rows=HALF_TILE) for part in parts]
        return torch.stack([half.unflatten(0, (-1, HALF_TILE)) for half in halves], dim=1).flatten(0, 2)

    if isinstance(parts[0][0], Bf16):
        return Packed(natural(lambda w: pad(w.values, columns=UNIT)))
    packed = parts[0][0].pack(stack)
    return packed._replace(data=packed.data.contiguous())
