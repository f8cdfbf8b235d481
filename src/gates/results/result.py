"""The shape of result.json. Every value is plain, strict JSON, so no number is NaN or infinite.

Indices start at 0. Step 0 is the token that prefill chooses, and each later step is one decode step.
Prompts, tokens as text, notes and messages may hold anything: a report must escape them.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NotRequired, cast

from typing_extensions import TypedDict  # pydantic refuses Python 3.11's own

from gates.results.artifact import ArtifactCheck, BatchNotRun, ThroughputNotRun, TokensNotRun
from gates.results.batch import BatchCheck
from gates.results.chat import ChatCheck
from gates.results.check import Check, FlipKind
from gates.results.export import Export, ServeCommands
from gates.results.paths import PathsCheck
from gates.results.quality import (
    AnswersCheck,
    NoiseFloor,
    PrefillCheck,
    QualityCheck,
    QualityNotMeasured,
    TopKCheck,
)
from gates.results.rank import Rank
from gates.results.release import ReleaseCheck
from gates.results.routing import Routing
from gates.results.server import ServerResult
from gates.results.tasks import TasksCheck
from gates.results.throughput import ThroughputCheck
from gates.results.trace import Trace
from gates.settings.gate import GATES

if TYPE_CHECKING:
    from gates.results.search import Search

SCHEMA_VERSION = 1

Verdict = Literal["promote", "reject", "error", "ranked"]
"""`ranked` is that of `mode=rank`, which judges nothing."""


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
    max_flip_rate: NotRequired[float | None]
    """Where no token differs, the share of flipped steps that so many steps still allow, at 95%."""


class Gates(TypedDict, total=False):
    """Empty for an error and for a trace. A gate run holds the first four."""

    artifact: ArtifactCheck
    chat: ChatCheck
    tokens: TokensCheck | TokensNotRun
    batch: BatchCheck | BatchNotRun
    quality: QualityCheck | QualityNotMeasured
    throughput: ThroughputCheck | ThroughputNotRun
    top_k: TopKCheck
    prefill: PrefillCheck
    release: ReleaseCheck
    tasks: TasksCheck
    answers: AnswersCheck
    paths: PathsCheck


class NextStep(TypedDict):
    purpose: str
    command: str
    """A whole command line, quoted for a POSIX shell."""


class Explanation(TypedDict):
    kind: Literal["near_tie", "damage", "not_finite", "no_flip", "unknown"]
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
    activations: NotRequired[str]
    held_on: NotRequired[str | None]
    """The device that held it, where the model was spread. From `cpu`, it went to the GPU at each use."""


class ArithmeticResult(TypedDict):
    """What ran in decode. Where matrices differ, the names are joined by `+`."""

    weights: str
    activations: str
    kv_cache: str


class SideResult(TypedDict):
    policy: str
    checkpoint: str
    fingerprint: str
    device: str
    """As torch names it, such as `cuda:0`."""
    device_name: str
    dequantized: bool
    placements: list[PlacementResult]
    arithmetic: NotRequired[ArithmeticResult]
    server: NotRequired[ServerResult]
    """Where the side is a server or a recording of one. `device` is then `server`, with no placements."""
    cached: NotRequired[bool]
    """Its tokens came from the cache of baselines."""


class IncumbentResult(SideResult):
    candidate_size: float | None
    """The candidate's weights in their formats, over the incumbent's. None beside a server."""
    candidate_speedup: float | None
    """Likewise, its decode speed at batch 1. None where no speed-up is claimed."""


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
    warnings: NotRequired[list[str]]
    """Likewise, on risks that the verdict does not cover."""
    config: dict[str, Any]
    """The resolved settings. Empty where they could not be read."""

    redacted: NotRequired[bool]
    """This is a public copy: the text of `prompts.file`, the answers and their ids were taken out."""
    error: NotRequired[Error]
    date: NotRequired[str]
    """When the run ended, in UTC, as in `2026-03-01T09:30:00Z`."""
    commit: NotRequired[str]
    """That of the git repository that it was started in, with `-dirty` where tracked files had changed."""

    # An error has none of the following.
    model: NotRequired[ModelResult]
    baseline: NotRequired[SideResult]
    candidate: NotRequired[SideResult]
    incumbent: NotRequired[IncumbentResult]
    device: NotRequired[str]
    """For the verdict line. It names both devices where the sides' differ."""
    control: NotRequired[bool]
    """The candidate is the baseline, so a promotion says nothing about a format."""
    tokens_compared: NotRequired[int]
    """By the check that decides."""
    longest_context: NotRequired[int]
    """The most tokens that any of those steps had before it."""
    versions: NotRequired[dict[str, str]]
    fingerprints: NotRequired[dict[str, str]]
    """Hashes of `code`, `checkpoint` and `prompts`, and of `tokenizers` and `baseline_tokens` where read."""
    seconds: NotRequired[float]
    noise_floor: NotRequired[NoiseFloor]
    routing: NotRequired[Routing]
    """For a gate on a mixture of experts."""
    explanation: NotRequired[Explanation]
    """For a rejection by tokens or logits."""
    trace: NotRequired[Trace]
    search: NotRequired["Search"]
    rank: NotRequired[Rank]
    export: NotRequired[Export]
    plugin: NotRequired[ServeCommands]
    """For a promotion of lossless weights, which vLLM can serve through the plug-in."""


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
        "warnings": [],
        "config": config or {},
        "error": error,
    }


def read_result(path: Path) -> Result:
    """Raises OSError if the file cannot be read, and ValueError if it is not a whole result."""
    from gates.results.schema import validate  # slow to build, and a single run reads no result

    return validate(json.loads(path.read_text(encoding="utf-8")))


def promotes(gates: Gates) -> bool:
    """The checks that the gate rests on decide, and every check that decides has passed."""
    checks = cast(dict[str, Check], gates)
    deciding = {name: check["passed"] for name, check in checks.items() if check.get("decides")}
    complete = any(deciding.keys() >= set(gate.required) for gate in GATES.values())
    return complete and all(passed is True for passed in deciding.values())


def failures(gates: Gates) -> list[str]:
    """The summaries of the deciding checks that have not passed."""
    checks = cast(dict[str, Check], gates).values()
    return [check["summary"] for check in checks if check["decides"] and not check["passed"]]


def exit_code(result: Result) -> int:
    """0 promote or ranked, 1 reject, 2 bad input, 3 a fault. What is none of the others is a fault."""
    if result["verdict"] in ("promote", "ranked"):
        return 0
    if result["verdict"] == "reject":
        return 1
    return 2 if "error" in result and result["error"]["kind"] == "input" else 3


def checks_of(result: Result) -> dict[str, Check]:
    """The checks that ran, by name."""
    checks = cast(dict[str, Check], result["gates"])
    return {name: check for name, check in checks.items() if check["passed"] is not None}


def throughput_of(result: Result) -> ThroughputCheck | None:
    return cast(ThroughputCheck | None, checks_of(result).get("throughput"))


def quality_of(result: Result) -> QualityCheck | None:
    return cast(QualityCheck | None, checks_of(result).get("quality"))
