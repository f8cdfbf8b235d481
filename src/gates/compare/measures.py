"""How far one step's logits lie from another's."""

import math
from collections.abc import Collection
from typing import SupportsFloat

import torch
from torch import Tensor

from gates.engines.protocols import NOT_FINITE, Step

OVERLAP = 10


def measure(baseline: Step, candidate: Step, top_k: int, ends: Collection[int] = ()) -> dict[str, Tensor]:
    """[rows] each, in float64 on the baseline's device. Where `finite` is False the rest mean nothing."""
    device = baseline.logits.device
    logits, tokens = candidate.logits.to(device), candidate.tokens.to(device)
    # Rows that only one side has are padding. The probability that the candidate gives them is lost to it.
    width = min(baseline.logits.shape[1], logits.shape[1])
    own, other = baseline.logits[:, :width], logits[:, :width]  # fp32 serves wherever nothing is summed
    a, b = own.double(), other.double()
    log_a, log_b = a.log_softmax(1), logits.log_softmax(1, torch.float64)[:, :width]
    chosen_a, chosen_b = (within(each, own)[:, None] for each in (baseline.tokens, tokens))
    error = b - a
    count = min(max(OVERLAP, top_k), a.shape[1])
    best_a, best_b = own.topk(count), other.topk(count)
    abs_error = error.abs().amax(1)  # finite only where all logits are
    # Ids are matched by the baseline's score for them, so that the order within an exact tie is free.
    scored = own.gather(1, best_b.indices)
    tenth = best_a.values[:, :OVERLAP].amin(1, keepdim=True)
    best_errors = error.gather(1, best_a.indices)
    return {
        "baseline_token": baseline.tokens,
        "candidate_token": tokens,
        "finite": abs_error.isfinite() & (baseline.tokens != NOT_FINITE) & (tokens != NOT_FINITE),
        "identical": same_bits(own, other),
        "kl": kl_divergence(log_a, log_b),
        "reverse_kl": kl_divergence(log_b, log_a),
        "baseline_end": _probability(log_a, ends),
        "candidate_end": _probability(log_b, ends),
        "top10_overlap": (scored[:, :OVERLAP] >= tenth).double().mean(1),
        "relative_l2": relative_l2(a, b),
        "abs_error": abs_error,
        "probability_change": (log_b.gather(1, chosen_a).exp() - log_a.gather(1, chosen_a).exp())[:, 0],
        "margin": (a.gather(1, chosen_a) - a.gather(1, chosen_b))[:, 0],
        "candidate_margin": (b.gather(1, chosen_b) - b.gather(1, chosen_a))[:, 0],
        "margin_error": (best_errors[:, 0] - best_errors[:, min(1, count - 1)]).abs(),
        "top_k_equal": (scored[:, :top_k] == best_a.values[:, :top_k]).all(1),
        "top_k_error": best_errors[:, :top_k].abs().amax(1),
    }


def _probability(logprobs: Tensor, tokens: Collection[int]) -> Tensor:
    """[rows]: that of any of `tokens`. They are read one by one, so that no index is copied to the device."""
    listed = (logprobs[:, token].exp() for token in tokens if 0 <= token < logprobs.shape[1])
    return sum(listed, torch.zeros_like(logprobs[:, 0]))


def within(tokens: Tensor, logits: Tensor) -> Tensor:
    """[rows] ids of `logits`. A token of padding, which they lack, counts as their least likely one."""
    return torch.where(tokens < logits.shape[1], tokens.clamp(min=0), logits.argmin(1))


def kl_divergence(first: Tensor, second: Tensor) -> Tensor:
    """[rows, outcomes] log-probabilities -> [rows]: KL(first‖second) in nats."""
    return (first.exp() * (first - second)).sum(1).clamp(min=0)


def relative_l2(reference: Tensor, other: Tensor) -> Tensor:
    """[rows, width] -> [rows] in float64. Finite for any finite fp32 values, also against all zeros."""
    reference, other = reference.double(), other.double()
    return (other - reference).norm(dim=1) / reference.norm(dim=1).clamp(min=1e-30)


def same_bits(first: Tensor, second: Tensor) -> Tensor:
    """[rows, width] fp32 -> [rows]."""
    return (first.view(torch.int32) == second.view(torch.int32)).all(1)


def finite_or_none(value: SupportsFloat) -> float | None:
    """A figure as JSON can hold it. A mean or a maximum over no steps is None too."""
    return float(value) if math.isfinite(value) else None
