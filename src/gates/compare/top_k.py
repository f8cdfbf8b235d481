"""The comparison of sides that give only their likeliest tokens.

KL over the tokens that both sides scored, with one bucket for all others, is a lower bound of the full KL.
"""

from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor

from gates.compare.logits import COLUMNS, comparison_frame
from gates.compare.measures import OVERLAP, kl_divergence
from gates.engines.protocols import ABSENT, Top

# k -> the least share of the full KL that the bound has come to. docs/servers.md has the method.
WORST_RATIOS = {1: 0.23, 5: 0.61, 20: 0.83, 100: 0.94}
# What fp32 logprobs leave of a sum's distance from 1.
_LEAST_REST = 1e-6


def worst_ratio(k: int) -> float:
    return WORST_RATIOS[max(measured for measured in WORST_RATIOS if measured <= k)]


def compare_tops(baseline: Sequence[Top], candidate: Sequence[Top]) -> pd.DataFrame:
    """As `compare_pairs` gives it, with `covered`, and NaN in the columns that need all logits.

    A step that a side gave nothing for has no row, and lowers every other step's `covered` instead.
    """
    names, tables, index = [*COLUMNS, "covered"], [], []
    for prompt, (first, second) in enumerate(zip(baseline, candidate, strict=True)):
        if not (first.ids.numel() and second.ids.numel()):
            continue
        answered = (first.ids[:, 0] != ABSENT) & (second.ids[:, 0] != ABSENT)
        measured, unknown = _measure(first, second), torch.full((len(answered),), torch.nan)
        tables.append(torch.stack([measured.get(name, unknown).double() for name in names], dim=1)[answered])
        index += [(prompt, step) for step in answered.nonzero().flatten().tolist()]
    frame = comparison_frame(torch.cat([torch.empty(0, len(names)), *tables]), index, names)
    return frame.assign(covered=frame.covered * len(frame) / max(1, sum(len(top.ids) for top in baseline)))


def _measure(baseline: Top, candidate: Top) -> dict[str, Tensor]:
    a, b = baseline.logprobs.double(), candidate.logprobs.double()
    a_of_b, b_of_a = _look_up(baseline, candidate.ids), _look_up(candidate, baseline.ids)
    shared = a.isfinite() & b_of_a.isfinite()
    masses = [torch.where(shared, side.exp(), 0).sum(1, keepdim=True) for side in (a, b_of_a)]
    log_a, log_b = (  # an outcome that is 1 on both sides adds nothing
        torch.cat((torch.where(shared, side, 0), (1 - mass).clamp(min=_LEAST_REST).log()), dim=1)
        for side, mass in zip((a, b_of_a), masses, strict=True)
    )
    k = min(a.shape[1], b.shape[1])
    measured = {
        "baseline_token": baseline.ids[:, 0],
        "candidate_token": candidate.ids[:, 0],
        "finite": ~(a.isnan().any(1) | b.isnan().any(1)),
        "identical": torch.zeros(len(a)),
        "top_k_equal": torch.zeros(len(a)),
        "kl": kl_divergence(log_a, log_b),
        "covered": masses[0][:, 0].clamp(max=1),
        "probability_change": b_of_a[:, 0].exp() - a[:, 0].exp(),
        # A token that a side did not list is at least as far behind as the last of its top k.
        "margin": a[:, 0] - a_of_b[:, 0].where(a_of_b[:, 0].isfinite(), _last(a[:, :k])),
        "candidate_margin": b[:, 0] - b_of_a[:, 0].where(b_of_a[:, 0].isfinite(), _last(b[:, :k])),
    }
    if k >= OVERLAP:
        measured["top10_overlap"] = (a_of_b[:, :OVERLAP] >= _last(a[:, :OVERLAP])[:, None]).double().mean(1)
    return measured


def _look_up(top: Top, ids: Tensor) -> Tensor:
    """Its logprob for each of [steps, n] ids, and -inf where it has none."""
    listed, order = top.ids.sort(1)
    places = torch.searchsorted(listed, ids.contiguous()).clamp(max=listed.shape[1] - 1)
    found = (listed.gather(1, places) == ids) & (ids != ABSENT)
    return torch.where(found, top.logprobs.gather(1, order.gather(1, places)).double(), -torch.inf)


def _last(logprobs: Tensor) -> Tensor:
    return logprobs.nan_to_num(neginf=0.0).amin(1)
