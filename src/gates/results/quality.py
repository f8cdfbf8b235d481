"""The checks in result.json that are judged from logits."""

from typing import Annotated, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from gates.results.check import Check, FlipKind, Plotted


class Metric(TypedDict):
    """A figure that the quality gate holds to a limit."""

    name: str
    """Its key in `QualityCheck`."""
    label: str
    value: float | None
    interval: list[float] | None
    """[low, high] at 95%, from resampling prompts. None for a maximum."""
    bound: Literal["min", "max"]
    limit: float | None
    """None where it is switched off."""
    passed: bool
    spans_limit: NotRequired[bool]
    """The limit lies inside the interval, so other prompts could give the other answer."""


class Band(TypedDict):
    """The steps whose context, the prompt included, has from `first` to `last` tokens."""

    first: int
    last: Annotated[int, Field(ge=0, lt=2**53)]
    prompts: int
    steps: int
    mean_kl: Plotted


class ComparedStep(TypedDict):
    """One step at which both sides were fed the baseline's tokens."""

    prompt: int
    step: int
    context: str
    baseline_token: int
    candidate_token: int
    baseline_text: str
    candidate_text: str
    kl: float
    margin: float
    """As in `Divergence`; 0 where the tokens agree."""
    kind: FlipKind | None
    """None where the tokens agree."""


class QualityCheck(Check):
    """The figures cover the steps with finite logits, and are None where there is no such step."""

    inconclusive: NotRequired[bool]
    """Every figure is within its limit, but the interval of one is not."""
    steps: int
    not_finite_steps: int
    bit_identical: bool
    top1_agreement: float | None
    """A share from 0 to 1, as is `top10_overlap`."""
    top10_overlap: float | None
    mean_kl: Plotted | None
    """KL(baseline‖candidate) in nats."""
    median_kl: float | None
    p99_kl: float | None
    max_kl: float | None
    relative_l2: float | None
    max_abs_error: float | None
    mean_probability_change: float | None
    """The candidate's probability for the baseline's token, less the baseline's."""
    rms_probability_change: float | None
    metrics: list[Metric]
    kl_by_step: list[float | None]
    """The mean over the prompts that reach each step."""
    kl_by_depth: NotRequired[list[Band]]
    top_k: NotRequired[int | None]
    """Set where a side gave only its k best tokens. Each KL is then a lower bound."""
    covered: NotRequired[float | None]
    """With `top_k`, the baseline's mean probability on the tokens that both sides scored."""
    worst_steps: list[ComparedStep]
    """The few with the largest KL, the largest first."""
    flips: list[ComparedStep]
    """Every step at which the tokens differ, by prompt and step."""


class QualityNotMeasured(TypedDict):
    passed: None
    decides: Literal[False]
    summary: str
    mean_kl: None


class TopKCheck(Check):
    k: int
    steps: int
    mismatched_steps: int
    """Steps whose k best ids differ, or come in another order."""
    max_score_error: float | None
    limit: float | None


class PrefillCheck(Check):
    """The candidate's logits after a prompt's prefill, against those after decoding it token by token."""

    prompts: int
    relative_l2: float | None
    argmax_equal: bool
    limit: float


class Distance(TypedDict):
    """How far one side's logits lie from those of fp32 arithmetic."""

    flips: int
    top1_agreement: float | None
    mean_kl: float | None
    relative_l2: float | None
    max_abs_error: float | None


class NoiseFloor(TypedDict):
    steps: int
    baseline: Distance
    candidate: Distance
    margin: float | None
    """How far the baseline's own rounding moves a margin. A flip within it is a near-tie."""


class AnswerFigure(TypedDict):
    name: Literal["ends", "first_tokens", "short_answers"]
    summary: str
    """Which steps it covers."""
    value: Plotted
    """A symmetric KL in nats."""
    limit: Plotted


class AnswersCheck(Check):
    figures: list[AnswerFigure]
