"""All logits -> the few logprobs that a side without them can be compared by."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gates.engines.protocols import ABSENT, Advance, Scored, Top

OWN = 10
"""A side's likeliest tokens, which are kept beside the wanted ones."""


def tops_of(stream: Iterable[Scored], wanted: Sequence[Top], on_progress: Advance | None = None) -> list[Top]:
    """`wanted` has a row for each step of `stream`. No step's logits outlive it."""
    width = max((top.ids.shape[1] for top in wanted), default=0)
    ids = [torch.full((len(top.ids), 1 + OWN + width), ABSENT) for top in wanted]
    logprobs = [torch.empty(each.shape) for each in ids]
    for each, top in zip(ids, wanted, strict=True):
        each[:, 1 + OWN : 1 + OWN + top.ids.shape[1]] = top.ids
    for step, live, (logits, tokens) in stream:
        rows = torch.stack([ids[prompt][step] for prompt in live]).to(logits.device)
        own = logits.topk(min(OWN, logits.shape[1])).indices
        rows[:, 0], rows[:, 1 : 1 + own.shape[1]] = tokens.clamp(min=0), own  # the sampler settles a tie
        rows[rows >= logits.shape[1]] = ABSENT
        found = logits.double().log_softmax(1).gather(1, rows.clamp(min=0)).float()
        found[~logits.isfinite().all(1)] = torch.nan
        for prompt, row, values in zip(live, rows.cpu(), found.cpu(), strict=True):
            ids[prompt][step], logprobs[prompt][step] = row, values
        if on_progress:
            on_progress(len(live))
    return [_tidied(*pair) for pair in zip(ids, logprobs, strict=True)]


def _tidied(ids: Tensor, logprobs: Tensor) -> Top:
    """Each id once, the likeliest first."""
    listed, order = ids.sort(dim=1, stable=True)
    repeated = torch.zeros_like(ids, dtype=torch.bool).scatter(
        1, order[:, 1:], listed[:, 1:] == listed[:, :-1]
    )
    ids = ids.masked_fill(repeated, ABSENT)
    logprobs, order = logprobs.masked_fill(ids == ABSENT, -torch.inf).sort(
        dim=1, descending=True, stable=True
    )
    return Top(ids.gather(1, order), logprobs)
