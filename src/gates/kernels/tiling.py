"""How the linear kernel is cut up for a shape. Nothing is tuned at run time.

The choices come from timing whole layers of the Llama 1B and 8B shapes on an H100 and an H200. For bf16 they
are within about 2% of the best of some 20 tilings for each matrix.
"""

import functools
from typing import NamedTuple

from gates.formats.fp8_int4 import Fp8Int4
from gates.formats.packing import UNIT

GROUP_ROWS = 8

# Rows of a matrix. A narrow one has no more tiles than the GPU has room for, and needs more warps on each.
VERY_NARROW = 2048
NARROW = 4096
WIDE = 16384


class Tiling(NamedTuple):
    warps: int
    """They split `in`. This is the one choice that changes bits, so it depends on the shape alone."""
    groups: int
    """Of 8 rows of x, in one block."""
    tiles: int
    """In one block. More of them share each load of x."""
    depth: int
    """Units of each tile that a warp has in flight."""
    resident_blocks: int
    """For each multiprocessor, which sets the limit on registers."""


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


@functools.cache
def tiling_for(format: str, out: int, columns: int, rows: int) -> Tiling:
    units = _ceil(columns, UNIT)
    steps = _ceil(units, 16 if out <= VERY_NARROW else 8 if out < WIDE else 4)
    warps = _ceil(units, steps)
    groups = 1 if rows <= GROUP_ROWS else 2 if rows <= 2 * GROUP_ROWS else 4
    resident_warps = 16
    if groups == 1:
        tiles, depth = 1, 4
    elif groups == 4 and format == Fp8Int4.name:  # its second term would spill registers
        tiles, depth, resident_warps = (2, 1, 12) if out >= WIDE else (1, 1, 16)
    elif out <= NARROW:
        tiles, depth = 1, 2
    else:
        tiles, depth = 2 if groups == 4 or out >= WIDE else 1, 1
    return Tiling(warps, groups, tiles, min(depth, steps), max(1, resident_warps // warps))
