"""Lets two engines generate. Where both are invariant, that may run wide, and compare in the same pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from gates.common.progress import progress
from gates.compare.following import generate_and_compare, own_tokens
from gates.compare.leaders import Leaders
from gates.engines.engine import Engine, slot_lengths
from gates.engines.generation import PromptStep
from gates.engines.protocols import NOT_FINITE, Generated, Placement, Session, Step
from gates.engines.route_log import RouteLog
from gates.modes.gate.checks.peak import measuring_peak
from gates.modes.gate.checks.rehearsal import Rehearsal
from gates.results.throughput import Memory
from gates.sides import baseline_cache
from gates.sides.coverage import recording_calls
from gates.sides.job import Job
from gates.sides.loading import Engines
from gates.sides.tokens_file import StoredTokens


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
    log: RouteLog | None = None
    leaders: Leaders = field(default_factory=Leaders)
    """Empty after a shared pass, whose comparison has the margins."""


class _Watcher:
    """Of one side in a wide or a shared pass, which it rehearses first."""

    def __init__(self, job: Job, engine: Engine) -> None:
        self._settings = job.settings.generation
        with measuring_peak(engine, _lengths(job)) as self._memory:
            self._rehearsal = Rehearsal(engine, job.prompt_tokens, self._settings)
        self._log = RouteLog(job.prompt_tokens) if engine.routed else None

    def __call__(self, places: Sequence[PromptStep], step: Step, session: Session) -> None:
        self._rehearsal.watch(places, step)
        if self._log:
            self._log.add(places, session)

    def generation(self, fed: Sequence[Generated], ran: list[Placement], width: int) -> Generation:
        departure = (
            f"the compared steps, at a batch of {width}, have other bits than its own generation at "
            f"generation.batch_size={self._settings.batch_size}"
        )
        problems = [] if self._rehearsal.agrees(fed) else [departure]
        return Generation(list(fed), self._memory, ran, problems=problems, log=self._log)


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
    watchers = [_Watcher(job, engine) for engine in engines]
    prompts, settings = job.prompt_tokens, replace(job.settings.generation, batch_size=width)
    top_k = job.settings.gate.top_k.k or 1
    with (
        progress("Generating and comparing logits", len(prompts) * settings.max_new_tokens) as advance,
        recording_calls(engines[:1]) as baseline_ran,
        recording_calls(engines[1:]) as candidate_ran,
    ):
        led, comparison = generate_and_compare(
            engines, prompts, settings, job.model.end_tokens, top_k, advance, watchers
        )
    baseline = watchers[0].generation(led, baseline_ran, width)
    candidate = watchers[1].generation(led, candidate_ran, width)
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
    leaders = Leaders()
    with progress(f"Generating with the {name}", len(prompts) * settings.max_new_tokens) as advance:
        if width == settings.batch_size:
            with measuring_peak(engine, _lengths(job)) as memory, recording_calls([engine]) as ran:
                sequences = engine.generate(prompts, settings, ends, advance, leaders)
            return Generation(sequences, memory, ran, leaders=leaders)
        watcher = _Watcher(job, engine)

        def watch(places: Sequence[PromptStep], step: Step, session: Session) -> None:
            watcher(places, step, session)
            leaders(places, step, session)

        with recording_calls([engine]) as ran:
            sequences = engine.generate(prompts, replace(settings, batch_size=width), ends, advance, watch)
    return replace(watcher.generation(sequences, ran, width), leaders=leaders)


def _lengths(job: Job) -> list[int]:
    return slot_lengths(job.prompt_tokens, job.settings.generation)


def _remember(job: Job, baseline: Generation) -> None:
    if not baseline.problems:  # a later run would take its tokens unchecked
        baseline_cache.remember(job, baseline.sequences)


def _begins_with(generated: Generated, tokens: list[int]) -> bool:
    chosen = generated.tokens if generated.finite else [*generated.tokens, NOT_FINITE]
    return chosen[: len(tokens)] == tokens
