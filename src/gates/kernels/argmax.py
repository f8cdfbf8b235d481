"""Greedy sampling in two stages: the best of each span of a row, then the best of those."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gates.kernels.overlap import let_next_start, overlapped, wait

SPAN = 2048


@triton.jit
def _best(
    scores: tl.tensor,
    ids: tl.tensor,
    best_scores: tl.tensor,
    best_ids: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A score that is not finite counts as infinite, with the id -1, so it wins both stages."""
    let_next_start(OVERLAP)
    wait(OVERLAP)
    row = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    inside = columns < WIDTH
    values = tl.load(scores + row * WIDTH + columns, inside, other=0.0)
    finite = tl.abs(values) < float("inf")
    values = tl.where(inside, tl.where(finite, values, float("inf")), -float("inf"))
    names = columns if ids is None else tl.load(ids + row * WIDTH + columns, inside)
    best = tl.max(values)
    place = row * tl.num_programs(0) + tl.program_id(0)
    tl.store(best_ids + place, tl.min(tl.where(values == best, tl.where(finite, names, -1), 0x7FFFFFFF)))
    if best_scores is not None:
        tl.store(best_scores + place, best)


def argmax(logits: Tensor, out: Tensor | None = None) -> Tensor:
    rows, width = logits.shape
    spans = triton.cdiv(width, SPAN)
    scores = logits.new_empty(rows, spans)
    ids = logits.new_empty(rows, spans, dtype=torch.int32)
    out = logits.new_empty(rows, dtype=torch.int64) if out is None else out
    _best[spans, rows](logits, None, scores, ids, width, SPAN, **overlapped(logits))
    _best[1, rows](
        scores, ids, None, out, spans, triton.next_power_of_2(spans), num_warps=1, **overlapped(logits)
    )
    return out
