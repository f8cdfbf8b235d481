"""How two outputs of one op differ. All sums are in float64."""

import hashlib
import math
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from gates.compare.measures import finite_or_none
from gates.modes.trace.stepper import Output
from gates.results.trace import Breakpoint, Difference, LogitsDiagnosis, TensorSummary, TokenScores

LISTED_RESIDUALS = 10
WORST_ROW_FACTOR = 10
"""One row may be this many times the limit on relative L2. Rounding alone gave SmolLM2-135M a row of 0.18."""

_LIMITED = {
    "max_relative_l2": ("relative_l2", "relative L2"),
    "min_cosine": ("cosine", "cosine"),
    "max_abs_error": ("max_abs_error", "largest error"),
    "max_mean_abs_error": ("mean_abs_error", "mean error"),
}


def row_errors(reference: Tensor, candidate: Tensor) -> Tensor:
    """Each row's relative L2.

    A real model's first token can be a thousand times the size of the others, so that in a norm over the
    whole tensor it would hide any error in them.
    """
    distances = (candidate - reference).norm(dim=1)
    return torch.where(distances == 0, 0.0, distances / reference.norm(dim=1))


def compare(
    reference: Output, candidate: Output, limits: Mapping[str, float]
) -> tuple[Breakpoint, str | None]:
    """The breakpoint, and the first limit that it misses, in words."""
    ours, theirs = reference.values.double(), candidate.values.double()
    errors, gaps = row_errors(ours, theirs), (theirs - ours).abs()
    cosines = (ours * theirs).sum(1) / (ours.norm(dim=1) * theirs.norm(dim=1)).clamp(min=1e-300)
    figures = {
        "cosine": float(torch.where(errors == 0, 1.0, cosines.clamp(-1, 1)).mean()),
        "relative_l2": float(errors.square().mean().sqrt()),
        "max_abs_error": float(gaps.max()),
        "mean_abs_error": float(gaps.mean()),
    }
    missed = None
    for name, limit in limits.items():
        key, label = _LIMITED[name]
        # Written so that NaN meets no limit.
        if not (figures[key] >= limit if name.startswith("min") else figures[key] <= limit):
            missed = f"{label} {figures[key]:.4g} is past the limit of {limit:g}"
            break
    worst_row, row_limit = float(errors.max()), WORST_ROW_FACTOR * limits.get("max_relative_l2", math.inf)
    if missed is None and worst_row > row_limit:
        missed = f"one row's relative L2 of {worst_row:.4g} is past {WORST_ROW_FACTOR} times the limit"
    point: Breakpoint = {
        **reference.place,
        "passed": missed is None,
        "position": reference.position + int(errors.nan_to_num(math.inf).argmax()),
        "cosine": finite_or_none(figures["cosine"]),
        "relative_l2": finite_or_none(figures["relative_l2"]),
        "worst_row_relative_l2": finite_or_none(worst_row),
        "max_abs_error": finite_or_none(figures["max_abs_error"]),
        "mean_abs_error": finite_or_none(figures["mean_abs_error"]),
        "reference": _summary(reference.values, ours),
        "candidate": _summary(candidate.values, theirs),
    }
    return point, missed


def first_difference(reference: Output, candidate: Output) -> Difference:
    differs = reference.values.view(torch.int32) != candidate.values.view(torch.int32)
    row, column = first_true(differs)
    return {
        **reference.place,
        "position": reference.position + row,
        "column": column,
        "reference_value": finite_or_none(reference.values[row, column]),
        "candidate_value": finite_or_none(candidate.values[row, column]),
        "differing_elements": int(differs.sum()),
        "elements": differs.numel(),
    }


def first_true(mask: Tensor) -> tuple[int, int]:
    return divmod(int(mask.flatten().byte().argmax()), mask.shape[1])


def _summary(values: Tensor, wide: Tensor) -> TensorSummary:
    return {
        "shape": list(values.shape),
        "sum": finite_or_none(wide.sum()),
        "rms": finite_or_none(wide.square().mean().sqrt()),
        "checksum": hashlib.sha256(values.numpy().data).hexdigest()[:16],
    }


def diagnose_logits(
    reference: Tensor, candidate: Tensor, step: int, tokenizer: PreTrainedTokenizerBase | None
) -> LogitsDiagnosis | None:
    if reference.shape != candidate.shape or not (reference.isfinite().all() and candidate.isfinite().all()):
        return None
    ours, theirs = reference - reference.mean(), candidate - candidate.mean()
    slope = finite_or_none(ours.dot(theirs) / ours.dot(ours)) or 0.0
    residuals = theirs - slope * ours

    def scores(token: int) -> TokenScores:
        return {
            "token": token,
            "text": None if tokenizer is None else str(tokenizer.decode([token])),
            "reference": float(reference[token]),
            "candidate": float(candidate[token]),
            "residual": float(residuals[token]),
        }

    largest = residuals.abs().topk(min(LISTED_RESIDUALS, len(residuals))).indices
    return {
        "step": step,
        "reference_argmax": scores(int(reference.argmax())),
        "candidate_argmax": scores(int(candidate.argmax())),
        "correlation": finite_or_none((ours.dot(theirs) / (ours.norm() * theirs.norm())).clamp(-1, 1)),
        "slope": slope,
        "intercept": float(candidate.mean() - slope * reference.mean()),
        "largest_residuals": [scores(token) for token in largest.tolist() if residuals[token] != 0],
    }
