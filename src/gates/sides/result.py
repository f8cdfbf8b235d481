"""Builds a result: which sides ran, how and on what, and the sections that its mode adds."""

import json
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from gates.checkpoint import Model
from gates.checkpoint.spec import Site
from gates.common.hashing import digest, file_digest
from gates.common.text import counted
from gates.engines.devices import describe_device
from gates.engines.protocols import Description, Placement, Runner
from gates.engines.text.samples import sample_files
from gates.formats.registry import source_digest
from gates.results.result import (
    SCHEMA_VERSION,
    ArithmeticResult,
    PlacementResult,
    Result,
    SideResult,
    Verdict,
)
from gates.settings.policy import EXPERT_ROLES
from gates.sides import provenance
from gates.sides.job import Job
from gates.sides.roles import kept_experts_note
from gates.sides.side import Side


def fingerprints(job: Job) -> dict[str, str]:
    settings = job.settings
    found = {
        "code": provenance.code_fingerprint(),
        "checkpoint": digest([job.model.fingerprint(), *(side.arithmetic.weights for side in job.all_sides)]),
        "prompts": digest(job.prompt_tokens or settings.trace.tokens),
    }
    if any(tokenizers := [model.tokenizer_fingerprint() for model in _models(job)]):
        found["tokenizers"] = digest(tokenizers)
    if (stored := settings.gate.baseline_tokens) is not None:
        found["baseline_tokens"] = file_digest(Path(stored).expanduser())
    if recordings := [side.policy.recording for side in job.all_sides if side.policy.recording]:
        found["recordings"] = digest([file_digest(Path(name).expanduser()) for name in recordings])
    if tasks := [prompt.request for prompt in job.prompts if prompt.request.expected is not None]:
        found["tasks"] = digest([asdict(request) | {"where": None} for request in tasks])
    if logs := [sample_files(side.policy, side.key) for side in job.sides if side.policy.scores is not None]:
        found["scores"] = digest([[(path.name, file_digest(path)) for path in paths] for paths in logs])
    searched = {name: source for name in settings.search.formats if (source := source_digest(name))}
    if sources := searched | {k: v for side in job.all_sides for k, v in side.arithmetic.sources.items()}:
        found["formats"] = digest(sources)
    return found


def build_result(
    job: Job,
    runners: Sequence[Runner] | None,
    verdict: Verdict,
    summary: str,
    notes: Sequence[str] = (),
    warnings: Sequence[str] = (),
    baseline_cached: bool | None = None,
    **sections: Any,
) -> Result:
    """`runners` is None where no side was loaded. `sections` are keys of `Result`; None leaves one out."""
    described = (
        [runner.describe() for runner in runners]
        if runners
        else [
            Description("a server" if side.policy.remote else describe_device(side.device), [], [])
            for side in job.sides
        ]
    )
    sides = {side.name: side_result(side, each) for side, each in zip(job.sides, described, strict=True)}
    if baseline_cached is not None:
        sides["baseline"]["cached"] = baseline_cached
    devices = {
        (side.device, each.device_name): each.device_name
        for side, each in zip(job.sides, described, strict=True)
    }
    result = {
        "schema_version": SCHEMA_VERSION,
        "mode": job.settings.mode,
        "verdict": verdict,
        "summary": summary,
        "control": job.control,
        "device": " against ".join(reversed(devices.values())),
        "notes": list(dict.fromkeys([*_notes(job, described), *notes])),
        "warnings": list(dict.fromkeys(warnings)),
        "gates": {},
        "model": {
            "name": job.model.name,
            "engine": job.settings.model.engine,
            "random": any(side.model.random for side in job.sides),
        },
        **sides,
        "prompts": [],
        "config": json.loads(json.dumps(asdict(job.settings))),
        "versions": provenance.versions(),
        "fingerprints": fingerprints(job),
        "seconds": round(time.perf_counter() - job.started, 3),
    }
    return cast(Result, {key: value for key, value in (result | sections).items() if value is not None})


def _notes(job: Job, described: Sequence[Description]) -> Iterator[str]:
    yield from (note for side in job.sides for note in side.model.notes)
    yield from job.prompts[0].notes if job.prompts else ()
    placed = [_placement_notes(each.placements) for each in described]
    for side, description, own in zip(job.sides, described, placed, strict=True):
        yield from description.notes
        for note in own:
            where = "On both sides" if all(note in each for each in placed) else f"In the {side.name}"
            yield f"{where}, {note}"
        yield from filter(None, [kept_experts_note(side.policy, side.key, side.model)])


def _models(job: Job) -> list[Model]:
    return list(dict.fromkeys([job.model, *(side.model for side in job.sides)]))


def side_result(side: Side, description: Description) -> SideResult:
    result: SideResult = {
        "policy": side.policy.name,
        "checkpoint": side.model.name,
        "fingerprint": side.arithmetic.weights,
        "device": str(side.device),
        "device_name": description.device_name,
        "dequantized": description.dequantized,
        "placements": _grouped(description.placements),
    }
    if side.policy.remote:
        result["device"] = "server" if side.policy.scores is None else "file"
        result["checkpoint"] = side.policy.scores or side.model.name
    if server := description.server:
        result["server"], result["checkpoint"] = server, server["source"] or server["model"]
        result["fingerprint"] = digest({**server, "url": None, "recording": None})
    if description.placements:
        result["arithmetic"] = _arithmetic(description.placements)
    return result


def _arithmetic(placements: Sequence[Placement]) -> ArithmeticResult:
    def joined(labels: Iterable[str]) -> str:
        return "+".join(sorted({name for label in labels for name in label.split("+")})) or "bf16"

    without_saying = ("head", "bf16"), ("router", "bf16")
    shown = [
        each
        for each in placements
        if each.phase == "decode" and (each.role, each.format) not in without_saying
    ]
    return {
        "weights": joined(each.format for each in shown),
        "activations": joined(each.activations for each in shown),
        "kv_cache": joined(each.kv_cache for each in shown if each.kv_cache),
    }


def _placement_notes(placements: Sequence[Placement]) -> list[str]:
    """The end of a sentence for each distinct note, with the matrices that it concerns."""
    matrices: dict[str, dict[Site, None]] = {}
    for each in placements:
        if each.note:
            matrices.setdefault(each.note, {})[each.role, each.layer] = None
    return [
        f"{', '.join(dict.fromkeys(role for role, _ in found))} ({_extent(found)}): {note.rstrip('.')}."
        for note, found in matrices.items()
    ]


def _extent(sites: Collection[Site]) -> str:
    if any(role in EXPERT_ROLES for role, _ in sites):
        return f"in {counted(len({layer for _, layer in sites} - {None}), 'layer')}"
    return f"{len(sites)} {'matrix' if len(sites) == 1 else 'matrices'}"


def _grouped(placements: Sequence[Placement]) -> list[PlacementResult]:
    """One entry for all the layers in which a role ran alike."""
    groups: dict[str, dict[str, Any]] = {}
    for each in placements:
        alike: dict[str, Any] = {
            key: [] if key == "layers" else getattr(each, key) for key in PlacementResult.__annotations__
        }
        groups.setdefault(repr(alike), alike)["layers"] += [] if each.layer is None else [each.layer]
    return cast(list[PlacementResult], list(groups.values()))
