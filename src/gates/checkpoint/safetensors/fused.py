"""One part of a matrix that a file stores fused, with its own codes and scales."""

from dataclasses import fields, replace
from typing import NamedTuple

from torch import Tensor

from gates.checkpoint.safetensors.layouts import Fp8, Layout, Shape
from gates.formats.base import BLOCK, Weight
from gates.formats.bf16 import Dequantized
from gates.formats.block_fp8 import BlockFp8
from gates.formats.tile_fp8 import TileFp8


class RowRange(NamedTuple):
    """The rows that a matrix takes up in a stored one, which may hold several."""

    module: str
    shape: Shape
    """The shape of the whole stored matrix."""
    start: int
    stop: int

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.shape[0]


def splits_tiles(layout: Layout, part: RowRange) -> bool:
    """Whether the part begins within a tile. All parts of that matrix then get a scale for each row."""
    return isinstance(layout, Fp8) and layout.format is TileFp8 and part.start % BLOCK != 0


def part_of(weight: Weight, part: RowRange, by_row: bool) -> Weight:
    rows = slice(part.start, part.stop)
    if part.is_whole:
        return weight
    if isinstance(weight, TileFp8):
        if by_row:
            return BlockFp8(weight.codes[rows].clone(), weight.row_scales()[rows].clone())
        tiles = slice(part.start // BLOCK, -(-part.stop // BLOCK))
        return TileFp8(weight.codes[rows].clone(), weight.scales[tiles].clone())
    if isinstance(weight, Dequantized):
        share = weight.stored_bytes * (part.stop - part.start) // weight.shape[0]
        weight = replace(weight, stored_bytes=share)
    members = {field.name: getattr(weight, field.name) for field in fields(weight)}
    by_rows = {name: each for name, each in members.items() if isinstance(each, Tensor) and each.ndim == 2}
    return replace(weight, **{name: each[rows].clone() for name, each in by_rows.items()})
