"""Kernels that work on each row by itself: the norm with its residual, and the gated activation."""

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
    if total is not None:
        tl.store(total + places, x, inside)
    tl.store(normed + places, x * tl.rsqrt(tl.sum(x * x) / WIDTH + EPS) * gain, inside)


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total, normed = torch.empty_like(residual), torch.empty_like(residual, dtype=torch.bfloat16)
    _launch_norm(residual, update, weight, total, normed, eps)
    return total, normed


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed = torch.empty_like(x)
    _launch_norm(x, None, weight, None, normed, eps)
    return normed


def _launch_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, total: Tensor | None, normed: Tensor, eps: float
) -> None:
    rows, width = x.shape
    span = triton.next_power_of_2(width)
    warps = min(max(span // 512, 4), 16)
    _add_norm[(rows,)](x, update, weight, total, normed, eps, width, span, num_warps=warps, **overlapped(x))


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
