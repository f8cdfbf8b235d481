"""How the linear kernel is cut up for a shape. Nothing here is measured at run time."""

import functools
from typing import NamedTuple

from gates.kernels.packing import TILE, UNIT

GROUP_ROWS = 8
MOST_GROUPS = 4

# Registers that one unit of one tile takes in a lane, between its load and its use.
UNIT_REGISTERS = {
    "bf16": 16,
    "row_fp8": 8,
    "block_fp8": 10,
    "tile_fp8": 10,
    "fp8_int4": 14,
    "lossless12": 16,
    "nvfp4": 5,
}


class Plan(NamedTuple):
    warps: int
    """They split `in`. This is the one choice that changes bits, so it depends on the shape alone."""
    groups: int
    """Of 8 rows of x, in one block."""
    tiles: int
    """In one block. More of them share each load of x."""
    depth: int
    """Units of each tile that a warp has in flight."""
    prefetch: int
    """Further units that it asks L2 for before it waits for the kernel before."""
    resident_blocks: int
    """For each multiprocessor, which sets the limit on registers."""


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def warps_for(out: int, columns: int) -> int:
    units = _ceil(columns, UNIT)
    wanted = 16 if out <= 2048 else 8
    return _ceil(units, _ceil(units, wanted))


@functools.cache
def plan_for(format: str, out: int, columns: int, rows: int) -> Plan:
    warps = warps_for(out, columns)
    steps = _ceil(_ceil(columns, UNIT), warps)
    groups = 1 if rows <= GROUP_ROWS else 2 if rows <= 2 * GROUP_ROWS else MOST_GROUPS
    tiles = 2 if groups > 1 and _ceil(out, TILE) >= 256 else 1
    depth = 4 if groups == 1 else 2 if groups == 2 or tiles == 1 else 1
    return Plan(warps, groups, tiles, min(depth, steps), 0, max(1, 16 // warps))
