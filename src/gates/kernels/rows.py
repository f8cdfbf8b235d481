"""Kernels that work on each row by itself: the norm with its residual, and SwiGLU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gates.kernels.overlap import let_next_start, overlapped, wait

SPAN = 1024


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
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
    tl.store(total + places, x, inside)
    tl.store(normed + places, x * tl.rsqrt(tl.sum(x * x) / WIDTH + EPS) * gain, inside)


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, width = residual.shape
    total, normed = torch.empty_like(residual), torch.empty_like(residual, dtype=torch.bfloat16)
    span = triton.next_power_of_2(width)
    warps = min(max(span // 512, 4), 16)
    _add_norm[(rows,)](
        residual, update, weight, total, normed, eps, width, span, num_warps=warps, **overlapped(total)
    )
    return total, normed


@triton.jit
def _swiglu(
    halves: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    let_next_start(OVERLAP)
    wait(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    gate = tl.load(halves + 2 * row * WIDTH + columns, columns < WIDTH)
    up = tl.load(halves + (2 * row + 1) * WIDTH + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


def swiglu(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width, dtype=torch.bfloat16)
    _swiglu[rows, triton.cdiv(width, SPAN)](gate_up, out, width, SPAN, **overlapped(out))
    return out
