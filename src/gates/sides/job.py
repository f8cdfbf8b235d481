"""The two sides of one run: opened and checked first, and loaded only when a mode asks for them."""

import dataclasses
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from gates.checkpoint import Model, open_checkpoint, require_same_model
from gates.common.hashing import digest, file_digest
from gates.engines.devices import describe_device, resolve_device
from gates.engines.protocols import Engine
from gates.prompts import Prompt, encode_prompts
from gates.results.result import SCHEMA_VERSION, Result, SideName, SideResult, Verdict
from gates.settings.model import ModelSettings
from gates.settings.policy import Policy
from gates.settings.run import Settings
from gates.sides import provenance
from gates.sides.loading import Loader
from gates.sides.placements import asked_formats, group_placements, is_dequantized, placement_notes


@dataclass(frozen=True)
class Side:
    name: SideName
    key: str
    """Its section of the config, `baseline` or `policy`."""
    policy: Policy
    model: Model
    device: torch.device


class Engines(NamedTuple):
    baseline: Engine
    candidate: Engine


class Job:
    """Creating one raises `InputError` for bad settings and checkpoints, and loads no weights."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self._started = time.perf_counter()
        settings.validate()
        provenance.code_fingerprint()  # now, while the files on disk are still those that were imported
        self.settings = settings
        self.folder = folder
        self.loader = Loader()
        self.model = _open_model(settings.model)
        self._models: dict[str | None, Model] = {None: self.model, settings.model.path: self.model}
        self.baseline = self._side("baseline", "baseline", settings.baseline)
        self.candidate = self._side("candidate", "policy", settings.policy)
        self.sides = (self.baseline, self.candidate)

    def _side(self, name: SideName, key: str, policy: Policy) -> Side:
        device = resolve_device(policy.device or self.settings.device)
        policy.validate_layers(key, self.model.layer_count)
        if policy.checkpoint not in self._models:
            other = _open_model(ModelSettings(path=policy.checkpoint, engine=self.settings.model.engine))
            require_same_model(self.model, other)
            self._models[policy.checkpoint] = other
        return Side(name, key, policy, self._models[policy.checkpoint], device)

    @cached_property
    def prompts(self) -> list[Prompt]:
        return encode_prompts(self.settings.prompts, self.model, self.settings.generation.max_new_tokens)

    @property
    def prompt_tokens(self) -> list[list[int]]:
        return [prompt.tokens for prompt in self.prompts]

    @property
    def _raw_tokens(self) -> list[int] | None:
        """The ids that a trace takes in place of the prompts, which are then never read."""
        return self.settings.trace.tokens if self.settings.mode == "trace" else None

    @property
    def same_weights(self) -> bool:
        first, second = self.baseline.model, self.candidate.model
        return first is second or first.fingerprint() == second.fingerprint()

    @property
    def control(self) -> bool:
        """Both sides ask for the same arithmetic on the same weights and device, whatever their names."""
        baseline, candidate = (
            (asked_formats(side.policy, self.model.layer_count), side.policy.kernels, side.device)
            for side in self.sides
        )
        stored = self.settings.mode == "gate" and self.settings.gate.baseline_tokens is not None
        return baseline == candidate and self.same_weights and not stored

    def text(self, tokens: Sequence[int]) -> str:
        """Special tokens included. Without a tokenizer, the ids."""
        tokenizer = self.model.tokenizer()
        if tokenizer is None:
            return "".join(f"<{token}>" for token in tokens)
        return str(tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def load(self, lengths: Sequence[int], policies: Sequence[Policy] = ()) -> Engines:
        """Load both sides, if they fit in memory with a session of `lengths` each.

        `policies` are those that the candidate's side will be loaded with later.
        """
        later = [dataclasses.replace(self.candidate, policy=policy) for policy in policies]
        self.require_memory([*self.sides, *later], lengths)
        return Engines(self.engine(self.baseline), self.engine(self.candidate))

    def require_memory(self, sides: Sequence[Side], lengths: Sequence[int]) -> None:
        self.loader.require_memory([(side.model, side.policy, side.device) for side in sides], lengths)

    def engine(self, side: Side) -> Engine:
        return self.loader.engine(side.model, side.policy, side.device, side.name)

    def fingerprints(self) -> dict[str, str]:
        models = (self.model, self.baseline.model, self.candidate.model)
        found = {
            "code": provenance.code_fingerprint(),
            "checkpoint": digest([model.fingerprint() for model in models]),
            "prompts": digest(self._raw_tokens or self.prompt_tokens),
        }
        if (stored := self.settings.gate.baseline_tokens) is not None:
            found["baseline_tokens"] = file_digest(Path(stored).expanduser())
        return found

    def result(self, verdict: Verdict, summary: str, engines: Engines) -> Result:
        """What the results of all modes hold."""
        notes = [note for side in self.sides for note in side.model.notes]
        notes += () if self._raw_tokens else self.prompts[0].notes
        for side, engine in zip(self.sides, engines, strict=True):
            notes += getattr(engine, "notes", ())
            notes += placement_notes(side.name, engine.placements)
        devices = dict.fromkeys(side.device for side in self.sides)
        return {
            "schema_version": SCHEMA_VERSION,
            "mode": self.settings.mode,
            "verdict": verdict,
            "summary": summary,
            "control": self.control,
            "device": " against ".join(describe_device(device) for device in reversed(devices)),
            "notes": list(dict.fromkeys(notes)),
            "gates": {},
            "model": {
                "name": self.model.name,
                "engine": self.settings.model.engine,
                "random": any(side.model.random for side in self.sides),
            },
            "baseline": _side_result(self.baseline, engines.baseline),
            "candidate": _side_result(self.candidate, engines.candidate),
            "prompts": [],
            "config": json.loads(json.dumps(dataclasses.asdict(self.settings))),
            "versions": provenance.versions(),
            "fingerprints": self.fingerprints(),
            "seconds": round(time.perf_counter() - self._started, 3),
        }


def _open_model(settings: ModelSettings) -> Model:
    if settings.engine == "transformers":
        from gates.engines.transformers.model import open_transformers

        return open_transformers(settings)
    return open_checkpoint(settings)


def _side_result(side: Side, engine: Engine) -> SideResult:
    return {
        "policy": side.policy.name,
        "checkpoint": side.model.name,
        "fingerprint": side.model.fingerprint(),
        "device": str(side.device),
        "device_name": describe_device(side.device),
        "dequantized": is_dequantized(engine),
        "placements": group_placements(engine.placements),
    }
