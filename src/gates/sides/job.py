"""A run's input, opened and checked: its settings, its two sides and its prompts. No weights are loaded."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from gates.checkpoint import Model, require_same_model
from gates.engines.devices import resolve_device
from gates.engines.protocols import Ability
from gates.engines.registry import make_backend, open_model, text_backend
from gates.formats.registry import require_formats
from gates.prompts import Prompt
from gates.settings.model import ModelSettings
from gates.settings.run import Settings
from gates.settings.side import SideSettings
from gates.sides import provenance
from gates.sides.depth import prompts_for
from gates.sides.roles import require_roles
from gates.sides.side import Side
from gates.sides.workload import Workload


@dataclass(frozen=True)
class Job:
    settings: Settings
    folder: Path
    model: Model
    """That of `model=`. Its tokenizer and end tokens serve both sides."""
    baseline: Side
    candidate: Side
    prompts: list[Prompt]
    """Empty where a trace takes raw ids, or the sides are logged samples."""
    arguments: Sequence[str]
    """Those of `python -m gates` that repeat this run, for the commands that a result prints."""
    started: float
    incumbent: Side | None = None
    """What is served today. It is never loaded beside the candidate."""

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.baseline, self.candidate

    @property
    def all_sides(self) -> tuple[Side, ...]:
        return (*self.sides, self.incumbent) if self.incumbent else self.sides

    @property
    def vocab_size(self) -> int:
        """The ids that both sides have. A checkpoint may pad them with further rows."""
        return min(side.model.vocab_size for side in self.sides)

    @property
    def prompt_tokens(self) -> list[list[int]]:
        return [prompt.tokens for prompt in self.prompts]

    @property
    def usual_prompts(self) -> list[Prompt]:
        """The prompts without the long ones that end the deep suite."""
        return [prompt for prompt in self.prompts if not prompt.long]

    @property
    def usual_tokens(self) -> list[list[int]]:
        return [prompt.tokens for prompt in self.usual_prompts]

    @property
    def workload(self) -> Workload:
        return Workload(self.prompt_tokens, self.settings.generation, self.model.end_tokens)

    @property
    def stored_baseline(self) -> bool:
        """A file of tokens stands in for the baseline, so that nothing is known to be equal."""
        return self.settings.mode == "gate" and self.settings.gate.baseline_tokens is not None

    @property
    def served(self) -> bool:
        return any(side.policy.remote for side in self.sides)

    @property
    def without_ids(self) -> bool:
        """Only the text of the answers is observed, since a side gives no more under this gate."""
        return self.served and self.settings.by_answers

    @property
    def control(self) -> bool:
        """Both sides ask for the same arithmetic on the same device, whatever their names."""
        baseline, candidate = ((side.arithmetic, side.device) for side in self.sides)
        return baseline == candidate and not self.stored_baseline

    def require(self, ability: Ability, what: str) -> None:
        """Raises `InputError` if a side lacks the ability that the setting `what` needs."""
        for side in self.sides:
            side.require(ability, what, "Use gate=release without it, which judges a server by its top k.")

    def with_candidate(self, policy: SideSettings) -> Self:
        """The same baseline and prompts against another policy. Checkpoints and loaded weights are shared."""
        return replace(self, candidate=replace(self.candidate, policy=policy))

    def text(self, tokens: Sequence[int]) -> str:
        return model_text(self.model, tokens)


def model_text(model: Model, tokens: Sequence[int]) -> str:
    """The tokens as text, special ones included. Without a tokenizer, their ids."""
    tokenizer = model.tokenizer()
    if tokenizer is None:
        return "".join(f"<{token}>" for token in tokens)
    return str(tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))


def open_job(settings: Settings, folder: Path, arguments: Sequence[str] = ()) -> Job:
    """Raises `InputError` for bad settings, checkpoints and prompts."""
    started = time.perf_counter()
    settings.validate()
    require_formats(settings)
    provenance.code_fingerprint()  # now, while the files on disk are still those that were imported
    if all(map(settings.gives_only_text, settings.all_sides)):  # nothing is tokenized here
        engine, backend = settings.model.engine, text_backend()
        model = backend.open(settings.model)
    else:
        remote = all(side.remote for side in settings.all_sides)
        engine, backend, model = open_model(settings.model, remote)
        settings = replace(settings, model=replace(settings.model, engine=engine))
    settings.validate()  # again, now that the engine is known
    models = {None: model, settings.model.path: model}

    def side(name: str, key: str, policy: SideSettings) -> Side:
        if settings.gives_only_text(policy):
            return Side(name, key, policy, model, torch.device("cpu"), text_backend())
        if policy.remote:
            return Side(name, key, policy, model, torch.device("cpu"), make_backend(engine, remote=True))
        device = resolve_device(policy.device or settings.device)
        if policy.checkpoint not in models:
            models[policy.checkpoint] = backend.open(ModelSettings(path=policy.checkpoint))
            require_same_model(model, models[policy.checkpoint])
        require_roles(policy, key, models[policy.checkpoint])
        return Side(name, key, policy, models[policy.checkpoint], device, backend)

    sides = side("baseline", "baseline", settings.sides[0]), side("candidate", "policy", settings.policy)
    third = [side("incumbent", "incumbent", settings.incumbent)] if settings.has_incumbent else []
    raw = settings.mode == "trace" and settings.trace.tokens is not None
    prompts = [] if raw else prompts_for(settings, model, [*sides, *third])
    return Job(settings, folder, model, *sides, prompts, arguments, started, *third)
