"""Lets the sides generate. Batch-invariant engines may run in a wider batch, and be compared as they go."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, cast

import pandas as pd
import torch
from torch import Tensor

from gates.common.progress import progress
from gates.compare.divergence import Scores, TopLogits, logprobs_at
from gates.compare.logits import generate_and_compare, own_tokens
from gates.compare.measures import same_bits
from gates.compare.routing import RouteLog
from gates.engines.engine import Engine, slot_lengths
from gates.engines.generation import PromptStep
from gates.engines.protocols import NOT_FINITE, Generated, Placement, Runner, Session, Step, Tokens
from gates.modes.gate.checks.batch import CPU_ROWS
from gates.modes.gate.observations import SideRecord
from gates.results.throughput import Memory
from gates.settings.generation import GenerationSettings
from gates.sides.baseline_cache import BaselineCache
from gates.sides.coverage import recording_calls
from gates.sides.job import Job
from gates.sides.side import Side
from gates.sides.workload import Workload

if TYPE_CHECKING:
    from gates.engines.server.remote import Remote

SPOT_STEPS = 4
"""A spot check runs prefill, a plain decode step, one that captures a graph, and a replay."""
SPOT_TOKENS = 4096
"""Once a spot check has read this many, the other rows only fill the batch."""


class Generation(NamedTuple):
    records: tuple[SideRecord, ...]
    ran: list[Placement]
    """The matrices that ran in it."""
    scores: Sequence[Scores]
    """For each side, what it gave its likeliest tokens as it generated."""
    comparison: pd.DataFrame | None = None


def generate_apart(
    job: Job, runners: Sequence[Runner], width: int, stored: list[Generated] | None
) -> Generation:
    """`stored` stands in for the baseline's generation, as the cache of baselines otherwise may."""
    workload, cache = job.workload, BaselineCache.of(job)
    known = stored or cache.recall()
    # Load changes a healthy server's tokens, so they are compared from requests that were sent alone.
    served = workload if job.settings.gate.teacher_forced else workload.at_batch(1)
    parts = [
        _recalled(side, runner, workload, known)
        if side is job.baseline and known
        else _generate(side, runner, served if side.policy.remote else workload, width)
        for side, runner in zip(job.sides, runners, strict=True)
    ]
    records, ran, scores = zip(*parts, strict=True)
    if not known and not records[0].problems:  # a later run would take its tokens unchecked
        cache.remember(records[0].sequences)
    return Generation(records, [placement for each in ran for placement in each], scores)


def generate_together(job: Job, runners: Sequence[Runner], width: int) -> Generation:
    """With the comparison. The candidate generates by itself only where it has left the baseline's tokens."""
    engines, wide = cast(Sequence[Engine], runners), job.workload.at_batch(width)
    watchers = [_Watcher(side, engine, job.workload) for side, engine in zip(job.sides, engines, strict=True)]
    top_k = job.settings.gate.top_k.k or 1
    cache = BaselineCache.of(job)
    with (
        progress("Generating and comparing logits", wide.steps) as advance,
        recording_calls(engines) as ran,
        cache.logits(width) as logits,
    ):
        sessions = logits.through(engines[0].open(wide.slot_lengths)), engines[1].open(wide.slot_lengths)
        led, comparison = generate_and_compare(sessions, engines[0].device, wide, top_k, advance, watchers)
        baseline, candidate = (watcher.record(led, width) for watcher in watchers)
        logits.sound &= not baseline.problems
    baseline = baseline._replace(recalled=logits.recalled)
    del sessions  # their KV caches are free for what follows
    if not baseline.problems:
        cache.remember(led)

    forced = own_tokens(led, comparison)
    parted = [prompt for prompt, each in enumerate(led) if not each.finite or each.tokens != forced[prompt]]
    again = wide.only(parted).run(engines[1].generate, "Generating with the candidate")
    own = dict(zip(parted, again, strict=True))
    candidate = candidate._replace(sequences=[own.get(prompt, each) for prompt, each in enumerate(led)])
    if not all(_begins_with(own[prompt], forced[prompt]) for prompt in parted):
        problem = "left to itself, it chooses other tokens than when it is fed the same ones"
        candidate = candidate._replace(problems=[*candidate.problems, problem])
    return Generation((baseline, candidate), ran, [_no_scores] * 2, comparison)


def _generate(
    side: Side, runner: Runner, workload: Workload, width: int
) -> tuple[SideRecord, list[Placement], Scores]:
    label, top_logits = f"Generating with the {side.name}", TopLogits()
    if not isinstance(runner, Engine):
        sequences = workload.run(runner.generate, label)
        if workload.settings.batch_size == 1 and side.policy.server.url:
            cast("Remote", runner).paths["alone"] = dict(enumerate(sequences))
        return SideRecord(side, runner, sequences), [], partial(logprobs_at, sequences)
    if width == workload.settings.batch_size:
        with _measuring_peak(runner, workload) as memory, recording_calls([runner]) as ran:
            sequences = workload.run(partial(runner.generate, watch=top_logits), label)
        return SideRecord(side, runner, sequences, memory), ran, top_logits.scores
    watcher = _Watcher(side, runner, workload)

    def watch(places: Sequence[PromptStep], step: Step, session: Session) -> None:
        watcher(places, step, session)
        top_logits(places, step, session)

    with recording_calls([runner]) as ran:
        sequences = workload.at_batch(width).run(partial(runner.generate, watch=watch), label)
    return watcher.record(sequences, width), ran, top_logits.scores


def _recalled(
    side: Side, engine: Runner, workload: Workload, sequences: list[Generated]
) -> tuple[SideRecord, list[Placement], Scores]:
    assert isinstance(engine, Engine)
    with _measuring_peak(engine, workload) as memory:
        if memory["peak_measured"]:  # a few steps allocate what the whole generation would
            SpotCheck(engine, workload.prompts, workload.settings)
    return SideRecord(side, engine, sequences, memory, recalled=True), [], _no_scores


def _no_scores(prompt: int, step: int) -> dict[int, float]:
    return {}


class _Watcher:
    """Watches one engine in a pass that is wider than the user's batch, or that is teacher-forced."""

    def __init__(self, side: Side, engine: Engine, workload: Workload) -> None:
        self._side, self._engine, self._batch_size = side, engine, workload.settings.batch_size
        with _measuring_peak(engine, workload) as self._memory:
            self._spot_check = SpotCheck(engine, workload.prompts, workload.settings)
        self._routes = RouteLog(workload.prompts) if engine.routed else None

    def __call__(self, places: Sequence[PromptStep], step: Step, session: Session) -> None:
        self._spot_check.watch(places, step)
        if self._routes:
            self._routes.add(places, session)

    def record(self, fed: list[Generated], width: int) -> SideRecord:
        departure = (
            f"the compared steps, at a batch of {width}, have other bits than its own generation at "
            f"generation.batch_size={self._batch_size}"
        )
        problems = [] if self._spot_check.agrees(fed) else [departure]
        return SideRecord(self._side, self._engine, fed, self._memory, problems=problems, routes=self._routes)


@contextmanager
def _measuring_peak(engine: Engine, workload: Workload) -> Iterator[Memory]:
    """One side's peak memory, as if no other side were loaded. It is complete when the block ends."""
    memory: Memory = {
        "weight_bytes_held": engine.bytes_held,
        "weight_bytes_in_format": engine.format_bytes,
        "weight_bytes_read": engine.bytes_read,
        "peak_bytes": engine.bytes_held + engine.cache_bytes_read(1) * sum(workload.slot_lengths),
        "peak_measured": engine.device.type == "cuda",
    }
    if not memory["peak_measured"]:  # the CPU has no counter, so the computed figure stands
        yield memory
        return
    # cuBLAS keeps the workspaces of its first call, which would count against the first side alone.
    engine.open([2]).prefill(0, [0, 0], 0)
    gc.freeze()  # older garbage that was freed inside the block would hide as much of the peak
    try:
        torch.cuda.reset_peak_memory_stats(engine.device)
        before = torch.cuda.memory_allocated(engine.device)
        yield memory
    finally:
        gc.unfreeze()
    memory["peak_bytes"] = engine.bytes_held + torch.cuda.max_memory_allocated(engine.device) - before


def _begins_with(generated: Generated, tokens: list[int]) -> bool:
    chosen = generated.tokens if generated.finite else [*generated.tokens, NOT_FINITE]
    return chosen[: len(tokens)] == tokens


class SpotCheck:
    """Holds a wider or a teacher-forced pass against an engine's first steps at the user's batch size.

    On a GPU it runs the longest prompts, so that it allocates what generation would. On the CPU, a few.
    """

    def __init__(self, engine: Engine, prompts: Tokens, settings: GenerationSettings) -> None:
        order = sorted(range(len(prompts)), key=lambda prompt: len(prompts[prompt]))
        count = settings.batch_size
        chosen = order[::-1][:count] if engine.device.type == "cuda" else order[: min(count, CPU_ROWS)]
        rows, slots = [prompts[prompt] for prompt in chosen], list(range(len(chosen)))
        session = engine.open(slot_lengths(rows, settings))
        whole = 1 + sum(total < SPOT_TOKENS for total in accumulate(map(len, rows)))
        rows[whole:] = [row[:1] for row in rows[whole:]]
        self._rows = dict(zip(chosen[:whole], slots, strict=False))
        self._steps: list[Step] = []
        self._equal: dict[PromptStep, Tensor] = {}
        step = session.prefill_many(slots, rows, settings.max_new_tokens - 1)
        for index in range(min(SPOT_STEPS, settings.max_new_tokens)):
            step = session.decode(slots, step.tokens) if index else step
            self._steps.append(Step(*(part.to("cpu", copy=True) for part in step)))  # out of the peak

    def watch(self, places: Sequence[PromptStep], step: Step) -> None:
        for row, (prompt, index) in enumerate(places):
            if index < len(self._steps) and prompt in self._rows:
                logits, token = (
                    part[self._rows[prompt]].to(step.logits.device) for part in self._steps[index]
                )
                same = same_bits(logits[None], step.logits[row : row + 1])
                self._equal[prompt, index] = same & (token == step.tokens[row])

    def agrees(self, fed: Sequence[Generated]) -> bool:
        """Whether the watched pass, along `fed`, had the same bits wherever it had the same history."""
        for prompt, row in self._rows.items():
            for index, (step, token) in enumerate(zip(self._steps, fed[prompt].tokens, strict=False)):
                if not self._equal[prompt, index]:
                    return False
                if step.tokens[row] != token:
                    break
        return True
