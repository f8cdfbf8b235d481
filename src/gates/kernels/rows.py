"""Kernels that work on each row by itself: the norm with its residual, and the gated activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gates.formats.base import BLOCK
from gates.kernels.fp8_rows import Fp8Rows, Scaling, empty_rows, store_codes, warps_for
from gates.kernels.overlap import let_next_start, overlapped, wait

SPAN = 1024


@triton.jit(do_not_specialize=["room"])
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    room: tl.int32,
    codes: tl.tensor,
    scales: tl.tensor,
    stored: tl.tensor,
    GROUPED: tl.constexpr,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    columns = tl.arange(0, SPAN)
    inside = columns < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside)
    wait(OVERLAP)
    x = tl.load(residual + places, inside, other=0.0)
    if update is not None:
        x += tl.load(update + places, inside, other=0.0)
    if total is not None:
        tl.store(total + places, x, inside)
    result = x * tl.rsqrt(tl.sum(x * x) / WIDTH + EPS) * gain
    tl.store(normed + places, result, inside)
    if codes is not None:
        values = tl.where(inside, result, 0.0).to(tl.bfloat16)
        store_codes(values, tl.program_id(0), room, codes, scales, stored, GROUPED, WIDTH, SPAN)


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total, normed = torch.empty_like(residual), torch.empty_like(residual, dtype=torch.bfloat16)
    _launch_norm((residual, update, weight, total, normed), eps)
    return total, normed


def add_norm_rounded(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, scaling: Scaling
) -> tuple[Tensor, Tensor, Fp8Rows]:
    """`add_norm`, and `round_rows` of its norm."""
    total, normed = torch.empty_like(residual), torch.empty_like(residual, dtype=torch.bfloat16)
    rows = empty_rows(residual, scaling)
    _launch_norm((residual, update, weight, total, normed), eps, rows, scaling.stored)
    return total, normed, rows


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed = torch.empty_like(x)
    _launch_norm((x, None, weight, None, normed), eps)
    return normed


def _launch_norm(
    tensors: tuple[Tensor, *tuple[Tensor | None, ...]],
    eps: float,
    rounded: Fp8Rows | None = None,
    stored: Tensor | None = None,
) -> None:
    rows, width = tensors[0].shape
    span = max(triton.next_power_of_2(width), BLOCK if rounded else 1)
    codes, scales, grouped, room = (*rounded[:3], rounded.places) if rounded else (None, None, False, 0)
    arguments = (*tensors, room, codes, scales, stored, grouped, eps, width, span)
    _add_norm[(rows,)](*arguments, num_warps=warps_for(span), **overlapped(tensors[0]))


@triton.jit
def _activate(
    halves: tl.tensor,
    out: tl.tensor,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    wait(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    gate = tl.load(halves + 2 * row * WIDTH + columns, columns < WIDTH)
    up = tl.load(halves + (2 * row + 1) * WIDTH + columns, columns < WIDTH)
    # (1 + tanh(y)) / 2 is sigmoid(2 y).
    opening = gate * (1.5957691216057 + 0.0713548162726 * gate * gate) if GELU else gate
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(opening) * up, columns < WIDTH)


def activate(gate_up: Tensor, activation: str) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width, dtype=torch.bfloat16)
    _activate[rows, triton.cdiv(width, SPAN)](
        gate_up, out, activation == "gelu_tanh", width, SPAN, **overlapped(out)
    )
    return out


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    """On a GPU, torch's elementwise kernels give a value the same bits wherever it lies."""
    return torch.where(logits.isfinite(), cap * torch.tanh(logits / cap), logits)
