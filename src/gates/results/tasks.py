"""The tasks check in result.json."""

from typing import NotRequired

from typing_extensions import TypedDict

from gates.results.check import Check


class TasksSide(TypedDict):
    accuracy: float
    cut: int | None
    """The answers that hit the length limit. None for logged samples."""
    output_tokens: int | None
    """Of all answers, with their reasoning. None where the side does not tell."""


class ChangedAnswer(TypedDict):
    """A prompt that only one side gets right. A logged sample has none of the texts."""

    name: str
    """Its place in the file of prompts, or its task and `doc_id`."""
    lost: bool
    """The baseline is the side that gets it right."""
    text: NotRequired[str]
    expected: NotRequired[str]
    baseline_text: NotRequired[str]
    candidate_text: NotRequired[str]


class TasksCheck(Check):
    """A repeated prompt counts once. Where logs have several filters, the figures are of the worst."""

    inconclusive: bool
    """It has not passed, and the evidence does not reject it either."""
    prompts_needed: int | None
    """About how many distinct prompts in all would settle it. None if it is settled, or none would."""
    max_drop: float
    label: str
    """The scorers that ran. For logs, the metric and the filter."""
    prompts: int
    baseline: TasksSide
    """With an incumbent, that side's."""
    candidate: TasksSide
    lost: int
    """The prompts that only the baseline gets right."""
    gained: int
    drop: float
    """The baseline's accuracy less the candidate's."""
    interval: list[float]
    """[low, high] of `drop`, at 95%."""
    token_ratio: float | None
    """The candidate's output tokens over the baseline's."""
    changed: list[ChangedAnswer]
    """The first of the lost prompts, then the first of the gained ones."""
