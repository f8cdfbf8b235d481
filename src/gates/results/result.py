"""The shape of result.json. Every value is plain, strict JSON, so no number is NaN or infinite.

Indices start at 0. Step 0 is the token that prefill chooses, and each later step is one decode step.
Prompts, tokens as text, notes and messages may hold anything: a report must escape them.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NotRequired, cast

from pydantic import Field
from typing_extensions import TypedDict  # pydantic refuses Python 3.11's own

from gates.results.trace import Trace

if TYPE_CHECKING:
    from gates.results.search import Search

SCHEMA_VERSION = 1

Verdict = Literal["promote", "reject", "error"]
SideName = Literal["baseline", "candidate"]
FlipKind = Literal["near_tie", "damage"]
Bytes = Annotated[int, Field(ge=0, lt=2**53)]
Plotted = Annotated[float, Field(gt=-1e100, lt=1e100)]  # beyond any run, and within what a chart can draw
SIDES: tuple[SideName, SideName] = ("baseline", "candidate")


class Check(TypedDict):
    """What every entry of `gates` holds."""

    passed: bool
    decides: bool
    """The verdict rests on it. The others are for information."""
    summary: str
    """One line with the outcome, which names the cause of a failure."""


class Divergence(TypedDict):
    """The first step at which the sides part on one prompt."""

    prompt: int
    step: int
    reason: Literal["token", "length", "not_finite"]
    baseline_token: int | None
    """None where that side had ended, or its logits were not finite."""
    candidate_token: int | None
    baseline_text: str | None
    candidate_text: str | None
    context: str
    """The end of the text that both sides had read by then."""
    margin: float | None
    """The baseline's logit for its own token, less its logit for the candidate's."""
    candidate_margin: float | None
    """The candidate's logit for its own token, less its logit for the baseline's."""
    kind: FlipKind | None


class TokensCheck(Check):
    first_divergence: Divergence | None
    """That of the first prompt that has one."""
    compared: int
    """Steps that both sides took from the same history, a diverging one included."""
    matching_prompts: int


class BatchSide(TypedDict):
    passed: bool
    bit_identical: bool
    invariant: bool
    """The engine promises identical bits, so that one differing bit fails."""
    relative_l2: float | None
    """The largest over rows and steps. None where logits were not finite."""
    argmax_equal: bool
    sampler_equal: bool
    lengths: list[int]
    """Of the rows, before the first decode step."""
    steps: int
    graph_replays: int | None
    """None for an engine without graphs."""
    problems: list[str]


class BatchCheck(Check):
    bit_identical: bool
    """On both sides."""
    baseline: BatchSide
    candidate: BatchSide


class Metric(TypedDict):
    """A figure that the quality gate holds to a limit."""

    name: str
    """Its key in `QualityCheck`."""
    label: str
    value: float | None
    interval: list[float] | None
    """[low, high] at 95%, from resampling prompts. None for a single prompt and for a maximum."""
    bound: Literal["min", "max"]
    limit: float | None
    passed: bool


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
    limit: float


class PrefillCheck(Check):
    """The candidate's logits after a prompt's prefill, against those after decoding it token by token."""

    prompts: int
    relative_l2: float | None
    argmax_equal: bool
    limit: float


class Timing(TypedDict):
    """One side in one phase at one batch size: a row of throughput.csv."""

    side: SideName
    phase: Literal["prefill", "decode"]
    batch: int
    context: int
    """Tokens in each row's prompt."""
    repeats: int
    tokens_per_second: float
    """The median over the repeats, all rows together."""
    spread: float
    """(fastest - slowest) / median."""
    speedup: float | None
    """Over the baseline. None on the baseline's rows, and where no speed-up is claimed."""
    bandwidth_share: float | None
    """Decode only: the weight and KV bytes read in a second, over the device's measured bandwidth."""


class Memory(TypedDict):
    weight_bytes_held: Bytes
    weight_bytes_read: Bytes
    """In one decode step."""
    peak_bytes: Bytes
    """This side's own: its weights, and what its generation allocates."""
    peak_measured: bool
    """False where the peak is computed as the weights and the KV cache, as on the CPU."""


class ThroughputCheck(Check):
    """It decides only where a limit is set. `timings` is empty where timing is switched off."""

    timings: list[Timing]
    speedup: Plotted | None
    """Decode at batch 1: the headline, and what `min_speedup` is held against."""
    baseline: Memory
    candidate: Memory
    min_speedup: float | None
    max_memory_bytes: int | None
    notes: list[str]
    """What the speeds do not say, to stand beside the table."""


class Gates(TypedDict, total=False):
    """Empty for an error and for a trace. A gate run holds the first four."""

    tokens: TokensCheck
    batch: BatchCheck
    quality: QualityCheck | QualityNotMeasured
    throughput: ThroughputCheck
    top_k: TopKCheck
    prefill: PrefillCheck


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


class NextStep(TypedDict):
    purpose: str
    command: str
    """A whole command line, quoted for a POSIX shell."""


class Explanation(TypedDict):
    kind: Literal["near_tie", "damage", "not_finite", "unknown"]
    sentence: str
    tie_margin: float
    """The margin up to which a flip was classed as a near-tie."""
    measured: bool
    """`tie_margin` comes from a noise floor, and not from a setting."""
    next_steps: list[NextStep]


class PromptResult(TypedDict):
    prompt_tokens: list[int]
    baseline_tokens: list[int]
    candidate_tokens: list[int]
    text: str
    shared_text: str
    """What both sides generated before they part: all of it, where they never do."""
    baseline_text: str
    """The whole generation. It starts with `shared_text`, as does `candidate_text`."""
    candidate_text: str
    divergence: Divergence | None
    mean_kl: NotRequired[float | None]


class PlacementResult(TypedDict):
    """How a role really ran, over all the layers in which it ran alike."""

    role: str
    phase: str
    layers: list[int]
    """Empty for the head."""
    requested: str
    format: str
    kernel: str
    dequantized: bool
    note: str | None


class SideResult(TypedDict):
    policy: str
    checkpoint: str
    fingerprint: str
    device: str
    """As torch names it, such as `cuda:0`."""
    device_name: str
    dequantized: bool
    placements: list[PlacementResult]
    cached: NotRequired[bool]
    """Its tokens came from the cache of baselines."""


class ModelResult(TypedDict):
    name: str
    engine: str
    random: bool


class Error(TypedDict):
    kind: Literal["input", "fault"]
    message: str
    traceback: NotRequired[str]


class Result(TypedDict):
    schema_version: int
    mode: str
    verdict: Verdict
    summary: str
    """Why, in one line. For an error, its message."""
    gates: Gates
    prompts: list[PromptResult]
    notes: list[str]
    """Sentences to stand beside the verdict."""
    config: dict[str, Any]
    """The resolved settings. Empty where they could not be read."""

    error: NotRequired[Error]

    # An error has none of the following.
    model: NotRequired[ModelResult]
    baseline: NotRequired[SideResult]
    candidate: NotRequired[SideResult]
    device: NotRequired[str]
    """For the verdict line. It names both devices where the sides' differ."""
    control: NotRequired[bool]
    """The candidate is the baseline, so a promotion says nothing about a format."""
    tokens_compared: NotRequired[int]
    """By the check that decides."""
    versions: NotRequired[dict[str, str]]
    fingerprints: NotRequired[dict[str, str]]
    """Hashes of `code`, `checkpoint` and `prompts`, and of `baseline_tokens` where that file is read."""
    seconds: NotRequired[float]
    noise_floor: NotRequired[NoiseFloor]
    explanation: NotRequired[Explanation]
    """For a rejection in which tokens differ, or logits were not finite."""
    trace: NotRequired[Trace]
    search: NotRequired["Search"]


@dataclass(frozen=True)
class NamedResult:
    """One result among those of a sweep or a merge."""

    name: str
    """What tells it from the others: its overrides, or its CI cell."""
    folder: Path
    result: Result


def error_result(error: Error, mode: str = "gate", config: dict[str, Any] | None = None) -> Result:
    return {
        "schema_version": SCHEMA_VERSION,
        "mode": mode,
        "verdict": "error",
        "summary": error["message"],
        "gates": {},
        "prompts": [],
        "notes": [],
        "config": config or {},
        "error": error,
    }


def read_result(path: Path) -> Result:
    """Raises OSError if the file cannot be read, and ValueError if it is not a whole result."""
    from gates.results.schema import validate  # slow to build, and a single run reads no result

    return validate(json.loads(path.read_text(encoding="utf-8")))


def promotes(gates: Gates) -> bool:
    """The batch check and one of tokens and quality decide, and every check that decides has passed."""
    checks = cast(dict[str, Check], gates)
    deciding = {name: check["passed"] for name, check in checks.items() if check.get("decides")}
    complete = "batch" in deciding and ("tokens" in deciding or "quality" in deciding)
    return complete and all(passed is True for passed in deciding.values())


def exit_code(result: Result) -> int:
    """0 promote, 1 reject, 2 bad input, 3 a fault. What is none of the first three is a fault."""
    if result["verdict"] == "promote":
        return 0
    if result["verdict"] == "reject":
        return 1
    return 2 if "error" in result and result["error"]["kind"] == "input" else 3


def checks_of(result: Result) -> dict[str, Check]:
    """The checks that ran, by name."""
    checks = cast(dict[str, Check], result["gates"])
    return {name: check for name, check in checks.items() if check["passed"] is not None}


def quality_of(result: Result) -> QualityCheck | None:
    return cast(QualityCheck | None, checks_of(result).get("quality"))
