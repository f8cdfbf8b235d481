"""Lays each format out for the decode kernel, in plain torch. `operands.cuh` is the other half.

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

from gates.formats import Bf16, BlockFp8, Fp8Int4, Lossless12, Nvfp4, RowFp8, TileFp8, Weight
from gates.formats.base import join_rows, pack_nibbles, pad, unpack_nibbles

TILE = 16
HALF_TILE = 8
UNIT = 64
LANES = 32

Parts = Sequence[Sequence[Weight]]
"""Matrices to stack along `out`, each as slabs of its rows."""

Stack = Callable[[Callable[[Any], Tensor]], Tensor]
"""Takes a [rows, width] plane from every slab, and stacks the planes in whole tiles."""


class Packed(NamedTuple):
    data: Tensor  # [tiles, units, bytes] uint8, or [out, in] bf16 padded to whole units
    row_values: Tensor | None = None  # [tiles, 8, 2] fp32: a scale or a base for each row
    block_values: Tensor | None = None  # scales of 128 columns, or the headers of the side table
    side: Tensor | None = None


def can_fuse(parts: Parts) -> bool:
    """Whether one launch can multiply all parts."""
    names = {part[0].name for part in parts}
    # Half a tile shares a tile_fp8 scale, so it cannot hold rows of two parts.
    straddles = names == {TileFp8.name} and any(row_count(part) % HALF_TILE for part in parts[:-1])
    return len(names) == 1 and not straddles


def row_count(part: Sequence[Weight]) -> int:
    return sum(slab.shape[0] for slab in part)


def _bytes(plane: Tensor) -> Tensor:
    return pad(plane.view(torch.uint8), columns=UNIT)


def _words(nibbles: Tensor, weight: Weight, fill: int = 0) -> Tensor:
    """Packed nibbles -> [rows, words, 8], a nibble each, in whole units."""
    return (pad(unpack_nibbles(nibbles, weight.shape[1]) ^ fill, columns=UNIT) ^ fill).unflatten(1, (-1, 8))


def _paired(words: Tensor) -> Tensor:
    """Put neighbouring columns 16 bits apart, so that one mask takes both halves of a bf16 pair."""
    return pack_nibbles(words.unflatten(2, (4, 2)).mT.flatten(1))


def _byte_chunks(plane: Tensor) -> Tensor:
    """[rows, columns] -> [tiles, units, 1024]: a chunk for each of a lane's two rows."""
    split = plane.view(len(plane) // TILE, 2, 8, -1, 2, 4, 8)  # tile, row, g, unit, half, t, byte
    return split.permute(0, 3, 1, 2, 5, 4, 6).flatten(2)


def _nibble_chunk(plane: Tensor) -> Tensor:
    """[rows, columns / 2] -> [tiles, units, 512]: a 32-bit word for each row and half of a lane."""
    split = plane.view(len(plane) // TILE, 2, 8, -1, 2, 4, 4)  # tile, row, g, unit, half, t, byte
    return split.permute(0, 3, 2, 5, 1, 4, 6).flatten(2)


def _row_pairs(plane: Tensor) -> Tensor:
    """[rows, blocks] -> [tiles, blocks, 8, 2] fp32: the values of a lane's two rows side by side."""
    return plane.float().view(len(plane) // TILE, 2, 8, -1).permute(0, 3, 2, 1).contiguous()


def _pack_row_fp8(stack: Stack) -> Packed:
    return Packed(_byte_chunks(stack(lambda w: _bytes(w.codes))), _row_pairs(stack(lambda w: w.scales)))


def _pack_block_fp8(stack: Stack) -> Packed:
    return Packed(_byte_chunks(stack(lambda w: _bytes(w.codes))), None, _row_pairs(stack(lambda w: w.scales)))


def _pack_tile_fp8(stack: Stack) -> Packed:
    scales = _row_pairs(stack(TileFp8.row_scales))[:, :, 0].contiguous()
    return Packed(_byte_chunks(stack(lambda w: _bytes(w.codes))), None, scales)


def _pack_fp8_int4(stack: Stack) -> Packed:
    coarse = _pack_row_fp8(lambda plane: stack(lambda w: plane(w.coarse)))
    residual = _nibble_chunk(stack(lambda w: _paired(_words(w.residual, w, fill=8))))
    scales = _row_pairs(stack(lambda w: w.scales))
    return Packed(torch.cat((coarse.data, residual), dim=2), coarse.row_values, scales)


def _pack_nvfp4(stack: Stack) -> Packed:
    codes = _nibble_chunk(stack(lambda w: _paired(_words(w.codes, w))))
    scales = stack(lambda w: pad(w.scales.view(torch.uint8), columns=4))
    split = scales.view(len(codes), 2, 8, -1, 2, 2)  # tile, row, g, unit, half, t / 2
    data = torch.cat((codes, split.permute(0, 3, 2, 5, 1, 4).flatten(2)), dim=2)
    return Packed(data, _row_pairs(stack(lambda w: w.tensor_scale.reshape(1, 1).expand(w.shape[0], 1))))


def _signs_and_offsets(weight: Lossless12) -> Tensor:
    """The mask 0x87 takes a word's first four from it, and the last four from it rotated left by 4 bits."""
    first, last = _words(weight.nibbles, weight).chunk(2, dim=2)
    return ((first & 8) << 4 | first & 7 | last & 8 | (last.roll(-1, dims=2) & 7) << 4).flatten(1)


def _drops(weight: Lossless12) -> Tensor:
    first, last = pad(weight.drops(), columns=UNIT).unflatten(1, (-1, 8)).chunk(2, dim=2)
    return (first | last << 4).flatten(1)


def _pack_lossless12(stack: Stack) -> Packed:
    drops = _nibble_chunk(stack(_drops)).unflatten(2, (LANES, -1))  # [tiles, units, lane, 16]
    listed = drops.amax(3) > 0
    side = torch.cat((drops[listed], drops.new_zeros(1, 16)))  # never empty
    counts = listed.sum(2)
    masks = torch.zeros_like(counts)
    for lane in range(LANES):
        masks |= listed[:, :, lane].long() << lane
    starts = counts.flatten().cumsum(0).view_as(counts) - counts
    del drops, listed
    low = _byte_chunks(stack(lambda w: _bytes(w.low)))
    data = torch.cat((low, _nibble_chunk(stack(_signs_and_offsets))), dim=2)
    return Packed(data, _row_pairs(stack(lambda w: w.bases)), masks | starts << 32, side)


PACKERS: dict[str, Callable[[Stack], Packed]] = {
    RowFp8.name: _pack_row_fp8,
    BlockFp8.name: _pack_block_fp8,
    TileFp8.name: _pack_tile_fp8,
    Fp8Int4.name: _pack_fp8_int4,
    Nvfp4.name: _pack_nvfp4,
    Lossless12.name: _pack_lossless12,
}


def pack(parts: Parts, gated: bool) -> Packed:
    def natural(plane: Callable[[Any], Tensor]) -> Tensor:
        return join_rows([plane(slab) for part in parts for slab in part])

    def stack(plane: Callable[[Any], Tensor]) -> Tensor:
        if not gated:
            return pad(natural(plane), rows=TILE)
        halves = [pad(join_rows([plane(slab) for slab in part]), rows=HALF_TILE) for part in parts]
        return torch.stack([half.unflatten(0, (-1, HALF_TILE)) for half in halves], dim=1).flatten(0, 2)

    name = parts[0][0].name
    if name == Bf16.name:
        return Packed(natural(lambda w: pad(w.values, columns=UNIT)))
    packed = PACKERS[name](stack)
    return packed._replace(data=packed.data.contiguous())
