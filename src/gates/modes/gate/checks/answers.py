"""The answers check: faults that touch few steps but many answers, which a mean over steps hides."""

import numpy as np
import pandas as pd

from gates.compare.logits import finite_steps
from gates.modes.gate.checks.spec import CheckSpec, Need, Outcome
from gates.modes.gate.observations import Evidence
from gates.results.quality import AnswerFigure, AnswersCheck
from gates.results.release import INCUMBENT_FACTOR

# How many budgets each figure may take. docs/method.md has the healthy figures that these come from.
END_FACTOR, START_FACTOR, SHORT_FACTOR = 10, 8, 5
FIRST_STEPS = 4
"""Prefill's token, and the first ones of decode."""
SHORT_STEPS = 16
"""The most tokens in a short answer."""
# One odd step can lift a mean of few. Such a mean is taken as if steps without error filled it up to this.
LEAST_STEPS, LEAST_SHORT_STEPS = 8, 32
_TINY = 1e-12


def answer_figures(
    steps: pd.DataFrame, budget: float, incumbent: pd.DataFrame | None = None
) -> list[AnswerFigure]:
    """With the steps of an `incumbent`, no limit is below a multiple of its own figure."""
    figures = _figures(steps, budget)
    for own, theirs in zip(figures, [] if incumbent is None else _figures(incumbent, budget), strict=False):
        own["limit"] = max(own["limit"], INCUMBENT_FACTOR * theirs["value"])
    return figures


def _figures(steps: pd.DataFrame, budget: float) -> list[AnswerFigure]:
    """Each is a symmetric KL, the mean of both directions: KL(baseline‖candidate) hardly sees added junk."""
    budget = max(budget, float(steps.kl.mean()))  # a candidate that is off everywhere is left to the mean
    steps = steps.assign(symmetric=(steps.kl + steps.reverse_kl) / 2)
    short = steps[steps.groupby("prompt").step.transform("max") < SHORT_STEPS]
    starts = steps[steps.step < FIRST_STEPS].groupby("step").symmetric.agg(_diluted)
    ending = [
        1 - (1 - steps[f"{side}_end"]).groupby(steps.prompt).prod() for side in ("baseline", "candidate")
    ]
    return [
        {
            "name": "ends",
            "summary": f"in whether to end (the baseline is {ending[0].mean():.0%} likely to end within an "
            f"answer, and the candidate {ending[1].mean():.0%})",
            "value": _diluted(_end_kl(steps).groupby(steps.prompt).sum()),
            "limit": END_FACTOR * budget,
        },
        {
            "name": "first_tokens",
            "summary": f"at step {starts.idxmax()} of the answers",
            "value": float(starts.max()),
            "limit": START_FACTOR * budget,
        },
        {
            "name": "short_answers",
            "summary": f"over the {short.prompt.nunique():,} answers of up to {SHORT_STEPS} tokens",
            "value": _diluted(short.symmetric, LEAST_SHORT_STEPS),
            "limit": SHORT_FACTOR * budget,
        },
    ]


def answer_faults(figures: list[AnswerFigure]) -> list[str]:
    return [
        f"The sides differ {each['summary']}: "
        f"a symmetric KL of {each['value']:.3g}, beyond {each['limit']:.3g}."
        for each in figures
        if each["value"] > each["limit"]
    ]


def _end_kl(steps: pd.DataFrame) -> pd.Series:
    """The symmetric KL of each step's choice between ending and going on."""
    a, b = (steps[f"{side}_end"].clip(_TINY, 1 - _TINY) for side in ("baseline", "candidate"))
    return (a - b) * (np.log(a / (1 - a)) - np.log(b / (1 - b))) / 2


def _diluted(values: pd.Series, least: int = LEAST_STEPS) -> float:
    return float(values.sum() / max(len(values), least))


def _judge(seen: Evidence, decides: bool) -> Outcome | None:
    steps = finite_steps(seen.outputs.scores)
    if steps.empty:  # which the gate's main check rejects
        return None
    figures = answer_figures(steps, seen.budget, seen.excuses)
    faults = answer_faults(figures)
    check: AnswersCheck = {
        "passed": not faults,
        "decides": decides,
        "summary": " ".join(faults) or "Ends, first tokens and short answers are within their limits.",
        "figures": figures,
    }
    return Outcome(check)


CHECK = CheckSpec("answers", _judge, Need.SCORES, asked=lambda gate: gate.teacher_forced)
