"""Rounds a product's input to FP8, with the codes and scales of `InputScheme.quantize`, for `fp8.cu`.

The norm rounds its own result. Attention and the gated product make a row in many thread blocks, none of
which knows its largest value, so their rows take one more kernel.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gates.formats import base, inputs
from gates.kernels.contract import Groups
from gates.kernels.overlap import let_next_start, overlapped, wait
from gates.kernels.tiling import GROUP_ROWS

BLOCK, E4M3_MAX = tl.constexpr(base.BLOCK), tl.constexpr(base.E4M3_MAX)
SMALLEST_TOKEN_SCALE = tl.constexpr(inputs.SMALLEST_TOKEN_SCALE)
SMALLEST_GROUP_AMAX = tl.constexpr(inputs.SMALLEST_GROUP_AMAX)


class Scaling(NamedTuple):
    """Where a row's scales come from. By default it has one, from its largest value."""

    grouped: bool = False
    stored: Tensor | None = None  # [experts, or 1] fp32: the checkpoint's


class Fp8Rows(NamedTuple):
    codes: Tensor  # [blocks, places, 128] uint8, in the order that `store_codes` gives
    scales: Tensor  # [blocks if grouped else 1, places] fp32
    grouped: bool
    rows: int
    """Of the products."""
    groups: Groups | None = None
    """For experts. Each group has `size` places, of which its choices take the first."""

    @property
    def places(self) -> int:
        return self.codes.shape[1]


def empty_rows(x: Tensor, scaling: Scaling, groups: Groups | None = None) -> Fp8Rows:
    blocks = triton.cdiv(x.shape[1], base.BLOCK)
    places = len(groups.spans) * groups.size if groups else triton.cdiv(len(x), GROUP_ROWS) * GROUP_ROWS
    codes = x.new_empty(blocks, places, base.BLOCK, dtype=torch.uint8)
    scales = x.new_empty(blocks if scaling.grouped else 1, places, dtype=torch.float32)
    return Fp8Rows(codes, scales, scaling.grouped, len(groups.choices if groups else x), groups)


@triton.jit
def _divided(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`div_rn` without its branches, for a quotient that does not overflow."""
    reciprocal = tl.div_rn(1.0, scale)
    rough = x * reciprocal
    return tl.fma(tl.fma(-rough, scale, x), reciprocal, rough)


@triton.jit
def store_codes(
    x: tl.tensor,
    place: tl.tensor,
    places: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    stored: tl.tensor,
    GROUPED: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """x: [SPAN] bf16, with zeros past WIDTH."""
    values = tl.reshape(x.to(tl.float32), (SPAN // BLOCK, BLOCK))
    blocks, columns = tl.arange(0, SPAN // BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = blocks * BLOCK < WIDTH
    if GROUPED:
        amax = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), SMALLEST_GROUP_AMAX)
        scale = tl.div_rn(amax, E4M3_MAX)
        tl.store(scales + blocks * places + place, scale, inside)
    else:
        if stored is None:
            scale = tl.div_rn(tl.max(tl.abs(x.to(tl.float32))), E4M3_MAX)
            scale = tl.where(scale > 0, tl.maximum(scale, SMALLEST_TOKEN_SCALE), 1.0)
        else:
            scale = tl.load(stored)
            values = tl.clamp(values, -E4M3_MAX * scale, E4M3_MAX * scale, tl.PropagateNan.ALL)
        tl.store(scales + place, scale)
    # A lane holds 8 neighbouring weights, which an instruction takes as two fours. So each 32 columns, as
    # 4 x 2 fours, are transposed. Each 16 bytes then go where `wgmma`'s 128-byte swizzle looks for them.
    four = columns // 4
    piece = (four // 8 * 2 + four % 2) ^ (place % 8)
    target = (blocks.to(tl.int64) * places + place) * BLOCK + piece * 16 + four // 2 % 4 * 4 + columns % 4
    tl.store(codes + target, _divided(values, scale).to(tl.float8e4nv).to(tl.uint8, bitcast=True), inside)


@triton.jit(do_not_specialize=["sharing", "places"])
def _round_rows(
    x: tl.tensor,
    choices: tl.tensor,
    spans: tl.tensor,
    sharing: tl.int32,
    places: tl.int32,
    codes: tl.tensor,
    scales: tl.tensor,
    stored: tl.tensor,
    GROUPED: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For experts, the grid is (a group's size, groups), and `sharing` choices take each row of x."""
    let_next_start(OVERLAP)
    row = tl.program_id(0)
    place = tl.program_id(1) * tl.num_programs(0) + row
    wait(OVERLAP)
    if spans is not None:
        span = spans + 4 * tl.program_id(1)
        if row >= tl.load(span + 2):
            return
        row = tl.load(choices + tl.load(span + 1) + row) // sharing
        if stored is not None:
            stored += tl.load(span)
    columns = tl.arange(0, SPAN)
    values = tl.load(x + row.to(tl.int64) * WIDTH + columns, columns < WIDTH, other=0.0)
    store_codes(values, place, places, codes, scales, stored, GROUPED, WIDTH, SPAN)


def round_rows(x: Tensor, scaling: Scaling, groups: Groups | None = None) -> Fp8Rows:
    rounded, width = empty_rows(x, scaling, groups), x.shape[1]
    span = max(triton.next_power_of_2(width), base.BLOCK)
    _round_rows[(groups.size, len(groups.spans)) if groups else (len(x),)](
        x.contiguous(),
        *(groups[:2] if groups else (None, None)),
        rounded.rows // len(x),
        rounded.places,
        rounded.codes,
        rounded.scales,
        scaling.stored,
        scaling.grouped,
        width,
        span,
        num_warps=warps_for(span),
        **overlapped(x),
    )
    return rounded


def warps_for(span: int) -> int:
    """Of a kernel that holds a whole row."""
    return min(max(span // 512, 4), 16)
