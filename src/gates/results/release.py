"""The release check in result.json."""

import math
from typing import Literal, NamedTuple, NotRequired

from typing_extensions import TypedDict

from gates.results.check import Check, Plotted
from gates.results.quality import Band

LEAST_PROMPTS, LEAST_STEPS = 20, 1000
"""The evidence that a verdict needs."""
PROMPT_FACTOR, BAND_FACTOR = 10, 3
"""How many budgets one prompt, and one band of depth, may take."""
# One odd step can lift a band that has few. Such a band is rejected only if these many would not dilute it.
LEAST_BAND_STEPS = 50
INCUMBENT_FACTOR = 2
"""A figure beyond its limit still passes up to this many times the incumbent's own."""
LEAST_REGRESSION = 0.001
"""The nats by which the candidate's mean KL may always exceed the incumbent's."""


class Regression(TypedDict):
    """Both sides' mean KL from the baseline, paired by prompt."""

    outcome: Literal["better", "no_worse", "worse", "inconclusive"]
    mean_kl: float
    """The incumbent's."""
    candidate_mean_kl: float
    difference: list[float]
    """[low, high] of the candidate's less the incumbent's, at 95%."""
    limit: float
    """On the candidate's."""
    top_k: int | None
    """Where a side is a server, the likeliest tokens over which both were taken."""


class ReleaseCheck(Check):
    """A repeated prompt counts once, but for `worst_prompt`. Each KL is as measured, not yet corrected."""

    inconclusive: bool
    """It has not passed, and the evidence does not reject it either."""
    prompts_needed: int | None
    """About how many distinct prompts in all would settle it. None if it is settled, or none would."""
    max_mean_kl: Plotted
    prompts: int
    steps: int
    mean_kl: Plotted | None
    interval: list[float] | None
    """[low, high] at 95%. None on too little evidence."""
    standard_error: float | None
    worst_prompt: int | None
    worst_prompt_kl: float | None
    worst_band: Band | None
    bound_ratio: float | None
    """Where KL is a lower bound, each was divided by this before it could pass."""
    baseline_noise: NotRequired[Plotted]
    """How far a baseline server is from its own scoring. It is added to the budget."""
    incumbent: NotRequired[Regression]


def budget_of(check: ReleaseCheck) -> float:
    return check["max_mean_kl"] + check.get("baseline_noise", 0)


class Doubt(NamedTuple):
    """A reason not to promote that is no reason to reject."""

    sentence: str
    prompts_needed: float = math.inf


def diluted_kl(band: Band) -> float:
    return band["mean_kl"] * min(1, band["steps"] / LEAST_BAND_STEPS)


def inconclusive(check: ReleaseCheck, doubts: list[Doubt]) -> ReleaseCheck:
    most = max(doubt.prompts_needed for doubt in doubts)
    needed = max(math.ceil(most), check["prompts"] + 1) if math.isfinite(most) else None
    remedy = f"About {needed:,} prompts would settle it." if needed else "More prompts would not settle it."
    summary = " ".join([*(doubt.sentence for doubt in doubts), remedy])
    return check | {"summary": summary, "inconclusive": True, "prompts_needed": needed}
