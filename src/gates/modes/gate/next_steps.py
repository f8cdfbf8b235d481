"""The commands that look further into a rejection. Each repeats the run's own prompts."""

from collections.abc import Iterator
from typing import NamedTuple

from gates.common.commands import override_key, rerun_command
from gates.engines.protocols import Ability
from gates.formats.registry import is_lossless
from gates.modes.gate.checks.release import LEAST_PROMPTS
from gates.results.result import NextStep
from gates.sides.job import Job


class Lead(NamedTuple):
    """The step to look at."""

    prompt: int
    step: int
    local: bool = False
    """Its prompt or its depth is beyond its own limit."""


def next_steps(job: Job, lead: Lead, finite: bool) -> list[NextStep]:
    return [
        {"purpose": purpose, "command": _command(job, added)} for purpose, added in _offers(job, lead, finite)
    ]


def _offers(job: Job, lead: Lead, finite: bool) -> Iterator[tuple[str, list[str]]]:
    gate, remote = job.settings.gate, job.served
    if finite and gate.name != "release" and (remote or _is_lossy(job)):
        few = f" (a verdict needs {LEAST_PROMPTS} prompts: prompts=large has them)"
        yield "Judge it by a budget of KL" + few * (len(job.prompts) < LEAST_PROMPTS), _gate(job, "release")
    if remote:
        return
    if finite and gate.name == "strict":
        yield "Judge every step by its logits", _gate(job, "quality")
    if finite and not gate.noise_floor and job.baseline.backend.name != "transformers":
        yield "Measure the noise floor", ["gate.noise_floor=true"]
    if finite and _is_lossy(job) and _can_rank(job):
        yield (
            "Rank layers and roles by their cost",
            ["mode=rank", *[f"rank.prompt={lead.prompt}"] * lead.local],
        )
    traced = ["mode=trace", f"trace.prompt={lead.prompt}", f"trace.step={lead.step}", "trace.keep_going=true"]
    # A lossy format's noise would hide a fault. A NaN shows through it, and may need it to arise.
    yield "Find the layer and op", traced + ["trace.isolate=true"] * (finite and _is_lossy(job))


def _is_lossy(job: Job) -> bool:
    """The candidate is not meant to give the baseline's values."""
    baseline, candidate = (side.arithmetic for side in job.sides)
    return any(
        getattr(baseline, name) != getattr(candidate, name) for name in ("weights", "inputs", "caches")
    ) or any(
        name != baseline.formats[use] and not (is_lossless(name) and is_lossless(baseline.formats[use]))
        for use, name in candidate.formats.items()
    )


def _can_rank(job: Job) -> bool:
    probed = all(Ability.PROBES in side.backend.abilities for side in job.sides)
    return probed and job.baseline.device == job.candidate.device


def _gate(job: Job, name: str) -> list[str]:
    """The overrides for another gate. A gate's file may choose a suite, as that of `release` does."""
    given = {override_key(each): each.partition("=")[2] for each in job.arguments}
    own_files = any(each.startswith("-") for each in job.arguments)
    if own_files or given.get("gate", "strict") not in ("strict", "quality"):
        return [f"gate.name={name}"]  # every file stays, whichever of them chose the prompts
    return [f"gate={name}", *["prompts=default"] * (name == "release" and "prompts" not in given)]


def _command(job: Job, added: list[str]) -> str:
    other_gate = {"gate", "gate.name"} & set(map(override_key, added))
    # Only a strict gate can read a file of tokens.
    return rerun_command(job.arguments, added, ["gate.name", "gate.baseline_tokens"] if other_gate else [])
