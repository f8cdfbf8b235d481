"""One part of a matrix that a file stores fused, with its own codes and scales."""

from dataclasses import fields, replace

from torch import Tensor

from gates.checkpoint.safetensors.layouts import Fp8, Layout
from gates.checkpoint.safetensors.names import Place
from gates.formats.base import BLOCK, Weight
from gates.formats.bf16 import Dequantized
from gates.formats.block_fp8 import BlockFp8
from gates.formats.tile_fp8 import TileFp8


def splits_tiles(layout: Layout, place: Place) -> bool:
    """Whether the part begins within a tile. All parts of that matrix then get a scale for each row."""
    return isinstance(layout, Fp8) and layout.format is TileFp8 and place.start % BLOCK != 0


def part_of(weight: Weight, place: Place, by_row: bool) -> Weight:
    rows = slice(place.start, place.stop)
    if place.stop - place.start == weight.shape[0]:
        return weight
    if isinstance(weight, TileFp8):
        if by_row:
            return BlockFp8(weight.codes[rows].clone(), weight.row_scales()[rows].clone())
        tiles = slice(place.start // BLOCK, -(-place.stop // BLOCK))
        return TileFp8(weight.codes[rows].clone(), weight.scales[tiles].clone())
    if isinstance(weight, Dequantized):
        share = weight.stored_bytes * (place.stop - place.start) // weight.shape[0]
        weight = replace(weight, stored_bytes=share)
    held = {field.name: getattr(weight, field.name) for field in fields(weight)}
    by_rows = {name: each for name, each in held.items() if isinstance(each, Tensor) and each.ndim == 2}
    return replace(weight, **{name: each[rows].clone() for name, each in by_rows.items()})
