"""All settings of one run, with those of the search, the ranking and the export."""

import math
from dataclasses import dataclass, field
from typing import Any

from gates.common.errors import InputError, require_one_of
from gates.settings.gate import GateSettings
from gates.settings.generation import GenerationSettings
from gates.settings.model import ModelSettings
from gates.settings.prompts import PromptSettings
from gates.settings.side import SideSettings
from gates.settings.tasks import validate_tasks
from gates.settings.trace import TraceSettings

MODES = ("gate", "selfcheck", "trace", "rank", "search")


@dataclass
class SearchSettings:
    formats: list[str] = field(default_factory=lambda: ["lossless12", "block_fp8", "row_fp8", "nvfp4"])
    """The formats to choose from."""
    minimize: str = "held"
    """`held` for the bytes in memory, or `read` for those that one decode step reads."""
    budget: int = 200
    """The most evaluations: probes, trials and the confirmation together."""
    held_out: float = 0.5
    """The share of the prompts that only the confirmation sees."""
    margin: float = 2.5
    """How far inside each limit a trial must stay, in standard errors."""
    probe_prompts: int = 8
    """The number of prompts on which each matrix is probed."""

    def validate(self) -> None:
        require_one_of("search.minimize", self.minimize, ("held", "read"))
        if self.budget < 2:
            raise InputError(
                f"search.budget={self.budget} is too small for a trial and the confirmation. Raise it."
            )
        if not 0 < self.held_out < 1:
            raise InputError(f"search.held_out={self.held_out} is not valid. Set it between 0 and 1.")
        if not 0 <= self.margin < math.inf:
            raise InputError(f"search.margin={self.margin} is not valid. Set it to a number, 0 or more.")
        if self.probe_prompts < 1:
            raise InputError(f"search.probe_prompts={self.probe_prompts} is too few. Set it to 1 or more.")


@dataclass
class RankSettings:
    probe_prompts: int = 8
    """The number of prompts on which each part is measured, spread evenly over the input."""
    prompt: int | None = None
    """The index of one prompt, to measure on it alone."""

    def validate(self) -> None:
        if self.probe_prompts < 1:
            raise InputError(f"rank.probe_prompts={self.probe_prompts} is too few. Set it to 1 or more.")
        if self.prompt is not None and self.prompt < 0:
            raise InputError(f"rank.prompt={self.prompt} is negative. Indices start at 0.")


@dataclass
class ExportSettings:
    path: str | None = None
    """A new folder. On a promotion, and only then, the candidate is written there as a checkpoint."""

    def validate(self, mode: str) -> None:
        if self.path is None:
            return
        if not self.path.strip():
            raise InputError("export.path is empty. Name a new folder, or set export.path=null.")
        if mode not in ("gate", "search"):
            raise InputError(f"mode={mode} promotes no policy, so it has none to export. Remove export.path.")


@dataclass
class Settings:
    mode: str = "gate"
    """`gate`, `selfcheck`, `trace`, `rank` or `search`."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    expect: str = "promote"
    """The verdict on which the process exits 0: `promote` or `reject`."""
    resume: bool = False
    """Keep the folder's earlier result, if its config, code, checkpoint and prompts still match."""
    labels: dict[str, Any] = field(default_factory=dict)
    """Your own labels for the reports. `+key=value` adds one."""
    model: ModelSettings = field(default_factory=ModelSettings)
    policy: SideSettings = field(default_factory=SideSettings)
    baseline: SideSettings = field(default_factory=SideSettings)
    incumbent: SideSettings = field(default_factory=lambda: SideSettings(name=""))
    """What is served today. There is none until a policy is chosen or a key is set."""
    prompts: PromptSettings = field(default_factory=PromptSettings)
    generation: GenerationSettings = field(default_factory=GenerationSettings)
    gate: GateSettings = field(default_factory=GateSettings)
    trace: TraceSettings = field(default_factory=TraceSettings)
    search: SearchSettings = field(default_factory=SearchSettings)
    export: ExportSettings = field(default_factory=ExportSettings)
    rank: RankSettings = field(default_factory=RankSettings)

    @property
    def sides(self) -> tuple[SideSettings, SideSettings]:
        """The baseline and the candidate. In a selfcheck, the server is its own baseline."""
        return self.policy if self.mode == "selfcheck" else self.baseline, self.policy

    @property
    def has_incumbent(self) -> bool:
        return self.incumbent != SideSettings(name="")

    @property
    def all_sides(self) -> tuple[SideSettings, ...]:
        return (*self.sides, self.incumbent) if self.has_incumbent else self.sides

    @property
    def by_answers(self) -> bool:
        """Whether the run is judged by its answers' text alone. A server is then only a chat endpoint."""
        return self.mode == "gate" and self.gate.rule.by_answers

    def gives_only_text(self, side: SideSettings) -> bool:
        """Whether the side is a chat endpoint or logged samples. A recording holds token ids."""
        return self.by_answers and side.remote and side.recording is None

    def validate(self) -> None:
        require_one_of("mode", self.mode, MODES)
        if self.mode == "selfcheck" and self.policy.server.url is None:
            raise InputError("mode=selfcheck needs a running server. Set policy.server.url.")
        require_one_of("expect", self.expect, ("promote", "reject"))
        self.model.validate()
        self.policy.validate("policy")
        self.baseline.validate("baseline")
        self.gate.validate(self.has_incumbent)
        if self.has_incumbent:
            self._validate_incumbent()
        validate_tasks(self)
        for section in (self.prompts, self.generation, self.trace, self.rank, self.search):
            section.validate()
        self.export.validate(self.mode)
        if self.model.engine == "transformers" and any(side.for_export for side in self.all_sides):
            raise InputError("for_export applies only in model.engine=gates. Set that, or for_export=false.")

    def _validate_incumbent(self) -> None:
        if (self.mode, self.gate.name) != ("gate", "release"):
            raise InputError("An incumbent needs gate=release and mode=gate. Set those, or remove it.")
        if self.incumbent.server.record is not None:
            raise InputError("An incumbent is not recorded. Record it as policy, in a run of its own.")
        self.incumbent.validate("incumbent")
