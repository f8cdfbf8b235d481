"""What a gate run observes of its sides. Every check is judged from these records."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from gates.compare.divergence import Texts
from gates.compare.routing import RouteLog
from gates.compare.top_k import TopKBound
from gates.engines.engine import Engine
from gates.engines.protocols import Generated, Placement, Runner, Top
from gates.modes.gate.paths import OWN_LIMIT
from gates.results.artifact import ArtifactDifference
from gates.results.quality import NoiseFloor
from gates.results.release import LEAST_REGRESSION
from gates.results.result import Divergence, SideResult
from gates.results.throughput import Memory, ThroughputCheck
from gates.settings.gate import GateSettings
from gates.sides.job import Job
from gates.sides.side import Side

if TYPE_CHECKING:
    from gates.engines.server.chat import ChatReply
    from gates.tasks.scoring import Item


@dataclass(frozen=True)
class Outputs:
    """The tokens and scores of the baseline and of one other side. They outlive the runners."""

    baseline: list[Generated]
    candidate: list[Generated]
    texts: Texts
    """The prompts, and the sequences along which `comparison` was made."""
    divergences: list[Divergence | None]
    comparison: pd.DataFrame | None
    """A row for each teacher-forced step. None unless a check needs scores."""
    tie_margin: float
    bound: TopKBound | None = None
    """Set where a side gives only its top k. `comparison` then has NaN in the columns that need logits."""
    baseline_noise: float = 0.0
    """The mean KL between a baseline server's answers and its own scoring, which the comparison includes."""
    tops: tuple[list[Top], list[Top]] | None = None
    """Beside `bound`, the two sides' logprobs from which `comparison` was made."""

    @property
    def scores(self) -> pd.DataFrame:
        """`comparison`, for a check with `Need.SCORES`."""
        assert self.comparison is not None
        return self.comparison

    @property
    def broken_at(self) -> tuple[int, int] | None:
        """The prompt and step of the first logits that were not finite, on either side."""
        found = [
            (prompt, len(each.tokens))
            for side in (self.baseline, self.candidate)
            for prompt, each in enumerate(side)
            if not each.finite
        ]
        if self.comparison is not None:
            broken = self.comparison[~self.comparison.finite]
            found += zip(broken.prompt.tolist(), broken.step.tolist(), strict=True)
        return min(found, default=None)


class SideRecord(NamedTuple):
    """One side's runner, and what it generated for the run's prompts."""

    side: Side
    runner: Runner
    sequences: list[Generated]
    memory: Memory | None = None
    """At `generation.batch_size`. None for a server."""
    recalled: bool = False
    """The sequences come from the cache of baselines or from a tokens file."""
    problems: Sequence[str] = ()
    """How it broke its promise of batch invariance while it generated. The batch check reports them."""
    routes: RouteLog | None = None
    """The experts that it took in the compared steps, where they were kept."""
    replies: Sequence["ChatReply"] = ()
    """The answers of a chat endpoint that gives no ids. Each of `sequences` is then empty."""

    @property
    def engine(self) -> Engine:
        """The runner of a side that runs in this process."""
        assert isinstance(self.runner, Engine)
        return self.runner


class Incumbent(NamedTuple):
    """What is served today, and the candidate, each compared with the baseline in the same way."""

    steps: pd.DataFrame
    candidate_steps: pd.DataFrame
    described: SideResult
    throughput: ThroughputCheck
    allowance: float
    """The baseline's noise in `steps`."""
    bound: TopKBound | None = None
    sequences: Sequence[Generated] = ()
    """Its own answers."""


@dataclass(frozen=True)
class Evidence:
    """What a check without `Need.RUNNERS` is given. A search's trials have no more than this."""

    gate: GateSettings
    outputs: Outputs
    incumbent: Incumbent | None = field(default=None, kw_only=True)

    @property
    def allowance(self) -> float:
        """What is added to a budget for the baseline's noise. A broken baseline must not excuse anything."""
        return min(self.outputs.baseline_noise, OWN_LIMIT)

    @property
    def budget(self) -> float:
        """The mean KL that the limits on single figures are multiples of."""
        if self.incumbent is None:
            return self.gate.max_mean_kl + self.allowance
        ratio = self.incumbent.bound.ratio if self.incumbent.bound else 1
        theirs, (least, noise) = float(self.incumbent.steps.kl.mean()), self.regression_slack
        relative = (theirs + max(self.gate.release.max_regression * theirs, least) + noise) / ratio
        absolute = self.gate.release.max_mean_kl
        return relative if absolute is None else min(relative, absolute + self.allowance)

    @property
    def regression_slack(self) -> tuple[float, float]:
        """The least excess over the incumbent that is allowed, and the noise that only the candidate met."""
        assert self.incumbent is not None
        ratio = self.incumbent.bound.ratio if self.incumbent.bound else 1
        return LEAST_REGRESSION * ratio, max(0.0, self.allowance - self.incumbent.allowance)

    @property
    def excuses(self) -> pd.DataFrame | None:
        """The incumbent's steps, by which single figures may pass. The user's own budget excuses nothing."""
        return self.incumbent.steps if self.incumbent and self.gate.release.max_mean_kl is None else None


@dataclass(frozen=True)
class Observations(Evidence):
    """What a check with `Need.RUNNERS` is given."""

    job: Job
    records: tuple[SideRecord, ...]
    """In the order of `job.sides`."""
    steps: list[int]
    """For each prompt, the number of steps that the gate's main check compares."""
    ran: list[Placement]
    """The matrices that ran in those steps."""
    file_differences: Sequence[ArtifactDifference]
    """Those that showed before any weights were loaded."""
    noise_floor: NoiseFloor | None
    logged: "list[list[Item]] | None" = None
    """Where the sides are logged samples, their documents under each filter."""

    @property
    def runners(self) -> list[Runner]:
        return [record.runner for record in self.records]
