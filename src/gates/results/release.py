"""The release check in result.json."""

from typing import NotRequired

from gates.results.check import Check, Plotted
from gates.results.quality import Band

LEAST_PROMPTS, LEAST_STEPS = 20, 1000
"""The evidence that a verdict needs."""
PROMPT_FACTOR, BAND_FACTOR = 10, 3
"""How many budgets one prompt, and one band of depth, may take."""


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


def budget_of(check: ReleaseCheck) -> float:
    return check["max_mean_kl"] + check.get("baseline_noise", 0)
