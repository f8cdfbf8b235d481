"""Lets two engines generate. Where both are invariant, that may run wide, and compare in the same pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from gates.common.progress import progress
from gates.compare.following import generate_and_compare, own_tokens
from gates.engines.engine import Engine, slot_lengths
from gates.engines.protocols import NOT_FINITE, Generated, Placement
from gates.modes.gate.checks.peak import measuring_peak
from gates.modes.gate.checks.rehearsal import Rehearsal
from gates.results.throughput import Memory
from gates.sides import baseline_cache
from gates.sides.baseline_tokens import StoredTokens
from gates.sides.coverage import recording_calls
from gates.sides.job import Job
from gates.sides.loading import Engines


@dataclass
class Generation:
    """That of one side."""

    sequences: list[Generated]
    memory: Memory
    """At `generation.batch_size`."""
    ran: list[Placement] = field(default_factory=list)
    recalled: bool = False
    problems: list[str] = field(default_factory=list)
    """For the batch check: how it broke the promise on which a wide or a shared pass rests."""


def generate_apart(
    job: Job, engines: Engines, width: int, stored: StoredTokens | None
) -> tuple[Generation, Generation]:
    if (known := stored.sequences if stored else baseline_cache.recall(job)) is None:
        baseline = _generate(job, "baseline", engines.baseline, width)
        _remember(job, baseline)
    else:
        with measuring_peak(engines.baseline, _lengths(job)) as memory:
            if memory["peak_measured"]:
                Rehearsal(engines.baseline, job.prompt_tokens, job.settings.generation)
        baseline = Generation(known, memory, recalled=True)
    return baseline, _generate(job, "candidate", engines.candidate, width)


def generate_together(job: Job, engines: Engines, width: int) -> tuple[Generation, Generation, pd.DataFrame]:
    """With the comparison. The candidate generates by itself only where it has left the baseline's tokens."""
    rehearsals, memories = zip(*(_rehearse(job, engine) for engine in engines), strict=True)
    prompts, settings = job.prompt_tokens, replace(job.settings.generation, batch_size=width)
    top_k, watches = job.settings.gate.top_k.k or 1, [each.watch for each in rehearsals]
    with (
        progress("Generating and comparing logits", len(prompts) * settings.max_new_tokens) as advance,
        recording_calls(engines[:1]) as baseline_ran,
        recording_calls(engines[1:]) as candidate_ran,
    ):
        led, comparison = generate_and_compare(
            engines, prompts, settings, job.model.end_tokens, top_k, advance, watches
        )
    baseline, candidate = (
        Generation(list(led), memory, ran, problems=_departure(job, rehearsal, led, width))
        for rehearsal, memory, ran in zip(rehearsals, memories, (baseline_ran, candidate_ran), strict=True)
    )
    _remember(job, baseline)

    forced = own_tokens(led, comparison)
    parted = [prompt for prompt, each in enumerate(led) if not each.finite or each.tokens != forced[prompt]]
    with progress("Generating with the candidate", len(parted) * settings.max_new_tokens) as advance:
        own = engines.candidate.generate(
            [prompts[i] for i in parted], settings, job.model.end_tokens, advance
        )
    for prompt, each in zip(parted, own, strict=True):
        candidate.sequences[prompt] = each
    if not all(_begins_with(candidate.sequences[prompt], forced[prompt]) for prompt in parted):
        candidate.problems.append("left to itself, it chooses other tokens than when it is fed the same ones")
    return baseline, candidate, comparison


def _generate(job: Job, name: str, engine: Engine, width: int) -> Generation:
    prompts, settings, ends = job.prompt_tokens, job.settings.generation, job.model.end_tokens
    with progress(f"Generating with the {name}", len(prompts) * settings.max_new_tokens) as advance:
        if width == settings.batch_size:
            with measuring_peak(engine, _lengths(job)) as memory, recording_calls([engine]) as ran:
                sequences = engine.generate(prompts, settings, ends, advance)
            return Generation(sequences, memory, ran)
        rehearsal, memory = _rehearse(job, engine)
        with recording_calls([engine]) as ran:
            sequences = engine.generate(
                prompts, replace(settings, batch_size=width), ends, advance, rehearsal.watch
            )
    return Generation(sequences, memory, ran, problems=_departure(job, rehearsal, sequences, width))


def _lengths(job: Job) -> list[int]:
    return slot_lengths(job.prompt_tokens, job.settings.generation)


def _rehearse(job: Job, engine: Engine) -> tuple[Rehearsal, Memory]:
    with measuring_peak(engine, _lengths(job)) as memory:
        return Rehearsal(engine, job.prompt_tokens, job.settings.generation), memory


def _departure(job: Job, rehearsal: Rehearsal, fed: Sequence[Generated], width: int) -> list[str]:
    if rehearsal.agrees(fed):
        return []
    asked = job.settings.generation.batch_size
    return [
        f"the compared steps, at a batch of {width}, have other bits than its own generation at "
        f"generation.batch_size={asked}"
    ]


def _remember(job: Job, baseline: Generation) -> None:
    if not baseline.problems:  # a later run would take its tokens unchecked
        baseline_cache.remember(job, baseline.sequences)


def _begins_with(generated: Generated, tokens: list[int]) -> bool:
    chosen = generated.tokens if generated.finite else [*generated.tokens, NOT_FINITE]
    return chosen[: len(tokens)] == tokens
