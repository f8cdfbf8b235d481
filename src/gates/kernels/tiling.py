"""How the linear kernels are cut up for a shape. Nothing is tuned at run time.

The choices come from timing whole layers of the Llama 1B and 8B shapes on an H100 and an H200. For bf16 they
are within about 2% of the best of some 20 tilings for each matrix.
"""

import functools
import itertools
from typing import NamedTuple

from gates.formats.bf16 import Bf16
from gates.formats.fp8_int4 import Fp8Int4
from gates.formats.nvfp4 import Nvfp4
from gates.formats.packing import TILE, UNIT
from gates.formats.tile_fp8 import TileFp8

GROUP_ROWS = 8
MOST_WARPS = 32  # in a block
EXPERT_STEPS = 8
UNPACK_STEPS = 2
FEWEST_FOR_FOUR = 1280  # columns, to leave none of four ranges of 128-column blocks empty

# Rows of a matrix. A narrow one has no more tiles than the GPU has room for, and needs more warps on each.
VERY_NARROW = 2048
NARROW = 4096
WIDE = 16384
ONE_WAVE = 6336  # the rows whose tiles fit 132 multiprocessors at three blocks each

# `linear` reads the weights again for each 32 rows of x. `wide` pays for its start once they add up to this.
PASS_ROWS = 32
FEWEST_WEIGHTS_READ = 12_000_000

# Bytes of scales and zero points, over those of the units. `one_row` has no registers for more.
MOST_SCALE_SHARE = 0.04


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


class RowTiling(NamedTuple):
    warps: int
    """`Tiling.warps`: the number of ranges that split `in`."""
    resident_blocks: int
    depth: int
    """Units in a stage."""
    stages: int
    """That a warp has in flight."""
    staged: int = 0
    """1 if the weights wait in shared memory, and 0 if in registers."""
    late: int = 0
    """1 if the next kernel may start only once this one has its input."""
    ranges: int = 1
    """That one warp takes in turn, so that more tiles fit one wave."""


class WideTiling(NamedTuple):
    warps: int
    """`Tiling.warps`, which here is only the number of ranges that split `in`."""
    rows: int
    """Of x, in one block."""
    tiles: int
    """In one block, a warp each."""
    splits: int
    """Blocks in a cluster, which share out the ranges."""
    halved: int = 0
    """1 where the last round of jobs would leave half the blocks idle, and so is cut into twice as many."""
    eager: int = 0
    """1 to arrange x in few blocks, and start the next kernel under the last stores. Slower at 128 rows."""
    shared_bytes: int = 226 * 1024
    """Nearly all that a multiprocessor has, so it holds one block."""


class Fp8Tiling(NamedTuple):
    splits: int
    """Blocks in a cluster, which split `in`. This is the one choice that changes bits."""
    rows: int
    """Of x, in one block."""
    warps: int
    """That multiply."""
    tiles: int
    """In one block: one or two for each warp."""
    resident_blocks: int
    shared_bytes: int
    late: int = 0
    """1 if the next kernel may start only under the stores."""
    routed: int = 0
    """1 for experts."""

    @property
    def threads(self) -> int:
        """As `fp8.cu` has them."""
        return 32 * (self.warps + (4 if self.warps == 8 and self.tiles * self.rows >= 1024 else 2))


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _ranges(out: int, columns: int) -> tuple[int, int]:
    """How many ranges split `in`, and the units in each."""
    units = _ceil(columns, UNIT)
    steps = _ceil(units, 16 if out <= VERY_NARROW else 8 if out < WIDE else 4)
    return _ceil(units, steps), steps


@functools.cache
def tiling_for(format: str, out: int, columns: int, rows: int) -> Tiling:
    warps, steps = _ranges(out, columns)
    groups = 1 if rows <= GROUP_ROWS else 2 if rows <= 2 * GROUP_ROWS else 4
    resident_warps = 16
    if groups == 1 and out > NARROW and format in (TileFp8.name, Nvfp4.name):  # more warps beat more depth
        tiles, depth, resident_warps = 1, 2, 32 if out >= WIDE else 24
    elif groups == 1:
        tiles, depth = 1, 4
        if format == Bf16.name and steps == depth:  # it could all be loaded under the kernels before it
            if NARROW < out <= ONE_WAVE:
                resident_warps = 24
            elif out <= VERY_NARROW:  # but not beside attention's blocks
                depth = 2
    elif groups == 4 and format == Fp8Int4.name:  # its second term would spill registers
        tiles, depth, resident_warps = (2, 1, 12) if out >= WIDE else (1, 1, 16)
    elif out <= NARROW:
        tiles, depth = 1, 2
    else:
        tiles, depth = 2 if groups == 4 or out >= WIDE else 1, 1
    return Tiling(warps, groups, tiles, min(depth, steps), max(1, resident_warps // warps))


@functools.cache
def row_tiling_for(unit_bytes: int, scale_share: float, out: int, columns: int) -> RowTiling | None:
    """For formats of 8 bits or fewer. None where `linear` was faster on an H200, or was not compared."""
    if unit_bytes > TILE * UNIT or scale_share > MOST_SCALE_SHARE or min(out, columns) < NARROW:
        return None
    warps, steps = _ranges(out, columns)
    four_bits = unit_bytes < TILE * UNIT
    if out >= WIDE:
        if not four_bits:
            return RowTiling(warps, resident_blocks=7, depth=2, stages=2)
        if _ceil(columns, UNIT) % (warps * GROUP_ROWS):
            return RowTiling(warps, resident_blocks=10, depth=2, stages=2, staged=1)
        return RowTiling(warps, resident_blocks=14, depth=4, stages=2, staged=1, late=1, ranges=2)
    if out % NARROW == 0:  # its tiles make nearly whole waves, at two blocks a multiprocessor
        if steps > GROUP_ROWS:
            return RowTiling(warps, resident_blocks=2, depth=2, stages=4 if four_bits else 2)
        return RowTiling(warps, resident_blocks=2, depth=8 if four_bits else 4, stages=1, late=int(four_bits))
    if 1.5 * NARROW <= out < 2 * NARROW:  # or most of one wave, at four
        if not four_bits:
            return RowTiling(warps, resident_blocks=4, depth=1, stages=4, staged=1)
        return RowTiling(warps, resident_blocks=4, depth=4, stages=1, late=1)
    return None


@functools.cache
def wide_tiling_for(out: int, columns: int, rows: int, multiprocessors: int) -> WideTiling | None:
    """None where `linear` is as fast."""
    passes = _ceil(rows, PASS_ROWS)
    if passes == 1 or out < VERY_NARROW or out * columns * passes < FEWEST_WEIGHTS_READ:
        return None

    def jobs(tiling: WideTiling) -> int:
        return _ceil(out, tiling.tiles * TILE) * _ceil(rows, tiling.rows)

    def cost(tiling: WideTiling) -> float:
        """Fitted on an H200. Its choice is 2% slower than the best there, on average over 12 shapes."""
        steps = _ceil(columns, UNIT) / tiling.splits + 4 * tiling.splits
        waves = _ceil(jobs(tiling), multiprocessors // tiling.splits)
        return waves * steps * (128 + tiling.rows) * (4 + tiling.tiles)

    warps, _ = _ranges(out, columns)
    choices = itertools.product((64, 96, 128), (4, 8), (1,) if warps % 2 else (1, 2))
    best = min((WideTiling(warps, *choice) for choice in choices), key=cost)
    rounds, rest = divmod(jobs(best), multiprocessors)
    halves = (best.tiles, best.splits) == (8, 1) and rounds > 0 and 0 < 2 * rest <= multiprocessors
    return best._replace(halved=int(halves), eager=int(rows <= 64))


def unpack_tiling_for(columns: int) -> Tiling:
    """Its ranges are short, and are spread over blocks."""
    return Tiling(_ceil(columns, UNPACK_STEPS * UNIT), 1, 1, 1, 1)


@functools.cache
def fp8_tiling_for(out: int, columns: int, rows: int, prefill: bool) -> Fp8Tiling:
    """From timing whole layers of the 8B shape on an H200, where one deep ring beat several short ones.

    Clusters of four were slow at one block for each multiprocessor. Prefill has enough jobs without clusters.
    """
    size = next((size for size in (8, 32, 64) if rows <= size), 128)
    if not prefill and out <= VERY_NARROW and columns >= FEWEST_FOR_FOUR:
        return Fp8Tiling(4, size, 4, 4, 2, 104 * 1024)
    splits = 1 if prefill or out >= WIDE or columns < VERY_NARROW else 2
    outputs = out * _ceil(rows, size)
    if outputs < NARROW or outputs == NARROW < columns:
        warps = tiles = 4
    else:
        warps, tiles = 8, 16 if splits == 1 and size == 128 and outputs >= 1.5 * WIDE else 8
    return Fp8Tiling(splits, size, warps, tiles, 1, 200 * 1024, late=int(size == 128 and not prefill))


@functools.cache
def fp8_experts_tiling_for(size: int) -> Fp8Tiling:
    if size <= PASS_ROWS:
        return Fp8Tiling(1, size, 4, 4, 3, 72 * 1024, routed=1)
    return Fp8Tiling(1, size, 8, 8, 1, 200 * 1024, routed=1)


def batches_for_each_tiling(most: int) -> list[int]:
    """Batches that between them take every tiling which one of up to `most` rows takes."""
    return [1, GROUP_ROWS, 2 * GROUP_ROWS, *range(PASS_ROWS, most + 1, PASS_ROWS)]


def group_size(rows: int, chosen: int, experts: int, wide: bool) -> int:
    """The most rows for which one block multiplies an expert. Over `PASS_ROWS`, it takes the wide kernel."""
    mean = rows * chosen / experts
    if wide and rows > PASS_ROWS and mean >= PASS_ROWS:
        return 64 if mean < 64 else 128
    expected = min(rows, 3 * mean)  # few experts get more
    return next((size for size in (GROUP_ROWS, 2 * GROUP_ROWS) if expected <= size), PASS_ROWS)


def _expert_ranges(columns: int) -> tuple[int, int]:
    """`_ranges` for experts, of which several run at once: so each needs fewer warps."""
    units = _ceil(columns, UNIT)
    steps = _ceil(units, min(_ceil(units, EXPERT_STEPS), 8))
    return _ceil(units, steps), steps


def _depth(bits: float, steps: int, deepest: int) -> int:
    """In rounds of equal depth. `deepest` is for bf16, and 4 bits allow twice that."""
    most = deepest // 2 if bits > 16 else deepest if bits >= 8 else 2 * deepest
    return _ceil(steps, _ceil(steps, most))


@functools.cache
def grouped_tiling_for(bits: float, columns: int, groups: int) -> Tiling:
    warps, steps = _expert_ranges(columns)
    if groups == 1:
        return Tiling(warps, groups, 1, _depth(bits, steps, 2), 24 // warps)
    return Tiling(warps, groups, 1 if bits > 16 else 2, 1, (12 if 9 < bits < 16 else 16) // warps)


def wide_grouped_tiling_for(columns: int, rows: int) -> WideTiling:
    return WideTiling(_expert_ranges(columns)[0], rows, 8, 1, eager=1)


@functools.cache
def single_tiling_for(bits: float, columns: int, gated: bool, chosen: int) -> Tiling:
    warps, steps = _expert_ranges(columns)
    if gated:
        return Tiling(warps, 1, 1, _depth(bits, steps, 2), 24 // warps)
    return Tiling(warps, 1, 1, _depth(bits, steps, 3 if chosen * warps <= 16 else 2), 1)
