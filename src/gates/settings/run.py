"""All settings of one run."""

from dataclasses import dataclass, field
from typing import Any

from gates.common.errors import InputError, require_one_of
from gates.settings.export import ExportSettings
from gates.settings.gate import GateSettings
from gates.settings.generation import GenerationSettings
from gates.settings.model import ModelSettings
from gates.settings.prompts import PromptSettings
from gates.settings.rank import RankSettings
from gates.settings.search import SearchSettings
from gates.settings.side import SideSettings
from gates.settings.trace import TraceSettings


@dataclass
class Settings:
    mode: str = "gate"
    """`gate`, `trace`, `rank` or `search`."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    expect: str = "promote"
    """The verdict on which the process exits 0. It never changes the verdict, nor an error's exit code."""
    resume: bool = False
    """Keep the folder's earlier result, if its config, code, checkpoint and prompts still match."""
    labels: dict[str, Any] = field(default_factory=dict)
    """The user's own, which change nothing. `+key=value` adds one."""
    model: ModelSettings = field(default_factory=ModelSettings)
    policy: SideSettings = field(default_factory=SideSettings)
    baseline: SideSettings = field(default_factory=SideSettings)
    prompts: PromptSettings = field(default_factory=PromptSettings)
    generation: GenerationSettings = field(default_factory=GenerationSettings)
    gate: GateSettings = field(default_factory=GateSettings)
    trace: TraceSettings = field(default_factory=TraceSettings)
    search: SearchSettings = field(default_factory=SearchSettings)
    export: ExportSettings = field(default_factory=ExportSettings)
    rank: RankSettings = field(default_factory=RankSettings)

    def validate(self) -> None:
        require_one_of("mode", self.mode, ("gate", "trace", "rank", "search"))
        require_one_of("expect", self.expect, ("promote", "reject"))
        self.model.validate()
        self.policy.validate("policy")
        self.baseline.validate("baseline")
        for section in (self.prompts, self.generation, self.gate, self.trace, self.rank, self.search):
            section.validate()
        self.export.validate(self.mode)
        if self.model.engine != "gates" and (self.policy.for_export or self.baseline.for_export):
            raise InputError("for_export applies only in model.engine=gates. Set that, or for_export=false.")
