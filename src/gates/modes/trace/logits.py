"""How the candidate's logits relate to the reference's."""

from typing import TYPE_CHECKING

from torch import Tensor

from gates.compare.measures import finite_or_none
from gates.results.trace import LogitsDiagnosis, TokenScores

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

LISTED_RESIDUALS = 10


def diagnose_logits(
    reference: Tensor, candidate: Tensor, step: int, tokenizer: "PreTrainedTokenizerBase | None"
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
