"""The gates, and the settings of their checks."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from gates.common.errors import InputError, require_one_of


class Gate(NamedTuple):
    """A rule for the verdict. Each check says for itself under which gates it decides."""

    main: str
    """The check whose summary explains a promotion."""
    required: tuple[str, ...]
    """The checks that must have decided in a promotion."""
    teacher_forced: bool
    """The verdict rests on both sides' scores for the same tokens, and not on equal tokens."""
    by_answers: bool = False
    """The verdict rests on the text of the answers, so a side need not give token ids."""


GATES = {
    "strict": Gate("tokens", ("tokens", "batch"), teacher_forced=False),
    "quality": Gate("quality", ("quality", "batch"), teacher_forced=True),
    "release": Gate("release", ("release", "artifact"), teacher_forced=True),
    "tasks": Gate("tasks", ("tasks",), teacher_forced=False, by_answers=True),
}


@dataclass
class QualityLimits:
    """Each is held against a mean over steps, but for `max_abs_error`, which holds for every step.

    None switches a limit off.
    """

    min_top1_agreement: float | None = 0.97
    """The least share of steps with the same best token."""
    min_top10_overlap: float | None = 0.95
    """The least mean overlap of the ten best tokens."""
    max_relative_l2: float | None = 0.03
    """The largest mean relative L2 error of the logits."""
    max_abs_error: float | None = 2.5
    """The largest error of any logit."""
    max_mean_kl: float | None = 0.003
    """The largest mean KL, in nats."""

    def validate(self) -> None:
        for name, value in vars(self).items():
            _require_range(f"gate.quality.{name}", value, 0, 1 if name.startswith("min_") else math.inf)


@dataclass
class ReleaseSettings:
    # The default lies between what 8-bit and 4-bit weights give.
    max_mean_kl: float | None = 0.02
    """The budget for mean KL, in nats. With an incumbent it applies only if you set it."""
    max_regression: float = 0.2
    """With an incumbent, the share of its mean KL by which the candidate's may be larger."""

    def validate(self) -> None:
        _require_range("gate.release.max_mean_kl", self.max_mean_kl, 0)
        _require_range("gate.release.max_regression", self.max_regression, 0)


@dataclass
class TaskSettings:
    max_drop: float = 0.02
    """How far accuracy may fall, as a share of all prompts: 0.02 allows 80% to become 78%."""
    scorer: str | None = "auto"
    """`auto`, `exact`, `number`, `choice`, `tool_call`, `json_schema`, or your own as `module.function`.

    With null, `gate=release` ignores `expected`.
    """
    metric: str | None = None
    """The metric to judge logged samples by, where they have several."""
    filter: str | None = None
    """The one filter to judge logged samples by. By default each filter must pass."""

    def validate(self) -> None:
        _require_range("gate.tasks.max_drop", self.max_drop, 0, 1)
        if self.max_drop == 1:
            raise InputError("gate.tasks.max_drop=1 would pass anything. For one point, set it to 0.01.")


@dataclass
class TopKSettings:
    k: int | None = None
    """Also require the k best ids of every step, in the same order."""
    max_score_error: float | None = 0.1
    """The largest error allowed in their logits."""

    def validate(self) -> None:
        _require_range("gate.top_k.k", self.k, 1)
        _require_range("gate.top_k.max_score_error", self.max_score_error, 0)


@dataclass
class PrefillSettings:
    enabled: bool = False
    """Also require the candidate's prefill to agree with its own token-by-token decode."""
    max_relative_l2: float = 0.1
    """Its limit, for the worst prompt. Rounded activations or an fp8 cache need up to 0.3."""

    def validate(self) -> None:
        _require_range("gate.prefill.max_relative_l2", self.max_relative_l2, 0)


@dataclass
class ChatSettings:
    """For a candidate that is a server."""

    enabled: bool = True
    """Check a server's chat endpoint."""
    answers: int = 16
    """The answers that each probe samples. Fewer take less time, and catch only larger faults."""
    answer_tokens: int | None = None
    """The length of the one long answer. By default the largest logged `max_tokens`, or else 1,024."""
    seed: int = 0
    """Chooses the built-in prompts and the requests' seeds."""

    def validate(self) -> None:
        _require_range("gate.chat.answers", self.answers, 2)
        _require_range("gate.chat.answer_tokens", self.answer_tokens, 1)


@dataclass
class ThroughputSettings:
    enabled: bool = True
    """Time both sides. Memory is reported either way."""
    min_speedup: float | None = None
    """Reject a candidate whose decode at batch 1 is not this many times as fast as the baseline's."""
    max_memory_gib: float | None = None
    """Reject a candidate whose peak memory is higher."""
    context: int | None = None
    """Tokens in each timed prompt: 256 on a GPU, 64 on a server, 8 on the CPU."""
    steps: int | None = None
    """Decode steps in a timed round: 16, or 2 on the CPU."""
    repeats: int | None = None
    """Timed rounds: 3. With `min_speedup`, a GPU runs 5 rounds of 32 steps."""

    def validate(self) -> None:
        for name in ("min_speedup", "max_memory_gib"):
            _require_range(f"gate.throughput.{name}", getattr(self, name), 0)
        for name in ("context", "steps", "repeats"):
            _require_range(f"gate.throughput.{name}", getattr(self, name), 1)
        if self.min_speedup is not None and not self.enabled:
            raise InputError(
                "gate.throughput.min_speedup needs timings, but gate.throughput.enabled=false. "
                "Remove one of the two."
            )


@dataclass
class GateSettings:
    name: str = "strict"
    """The gate, as `gate=NAME` chooses it."""
    quality: QualityLimits = field(default_factory=QualityLimits)
    release: ReleaseSettings = field(default_factory=ReleaseSettings)
    tasks: TaskSettings = field(default_factory=TaskSettings)
    top_k: TopKSettings = field(default_factory=TopKSettings)
    prefill: PrefillSettings = field(default_factory=PrefillSettings)
    chat: ChatSettings = field(default_factory=ChatSettings)
    throughput: ThroughputSettings = field(default_factory=ThroughputSettings)
    measure_quality: bool = False
    """Report the quality figures under `strict` too, where they decide nothing."""
    noise_floor: bool = False
    """Also run the baseline in fp32, and report each side's distance from that."""
    tie_margin: float = 0.1
    """Without a noise floor, a changed token is reported as a near-tie up to this gap between logits."""
    batch_invariant: bool = False
    """Reject a server that gives other tokens under load than alone."""
    allow: list[str] = field(default_factory=list)
    """The names of the differences that you accept."""
    cache_baseline: bool = True
    """Reuse the baseline's tokens and logits from an earlier run or job."""
    baseline_tokens: str | None = None
    """A file of tokens to use in place of the baseline's generation."""
    save_baseline_tokens: str | None = None
    """Write the baseline's tokens to this file."""

    @property
    def rule(self) -> Gate:
        return GATES[self.name]

    @property
    def teacher_forced(self) -> bool:
        return self.rule.teacher_forced

    @property
    def max_mean_kl(self) -> float:
        """The gate's limit on mean KL, or the release gate's where it has none."""
        limits = (self.quality.max_mean_kl if self.name == "quality" else None, self.release.max_mean_kl, 0.0)
        return next(limit for limit in limits if limit is not None)

    def validate(self, has_incumbent: bool = False) -> None:
        require_one_of("gate.name", self.name, GATES)
        limits = vars(self.quality).values() if self.name == "quality" else [self.release.max_mean_kl]
        if self.teacher_forced and not has_incumbent and all(limit is None for limit in limits):
            raise InputError(
                f"Every limit under gate.{self.name} is null, so gate={self.name} would pass anything. "
                f"Set gate.{self.name}.max_mean_kl."
            )
        for section in (self.quality, self.release, self.top_k, self.prefill, self.chat, self.throughput):
            section.validate()
        self.tasks.validate()
        _require_range("gate.tie_margin", self.tie_margin, 0)
        if self.baseline_tokens is not None and self.teacher_forced:
            raise InputError(
                f"gate.baseline_tokens holds tokens, but gate={self.name} compares logits, so the file "
                "would decide nothing. Use gate=strict, or remove gate.baseline_tokens."
            )
        if self.baseline_tokens is not None and self.save_baseline_tokens is not None:
            raise InputError(
                "With gate.baseline_tokens the baseline generates nothing for gate.save_baseline_tokens "
                "to write. Remove one of the two."
            )


def _require_range(setting: str, value: float | None, low: float, high: float = math.inf) -> None:
    if value is not None and not (math.isfinite(value) and low <= value <= high):
        valid = f"a finite number, {low} or more" if high == math.inf else f"a share from {low} to {high}"
        raise InputError(f"{setting}={value} is not valid. Set it to {valid}.")
