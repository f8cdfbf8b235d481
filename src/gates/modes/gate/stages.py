"""The long stages of a gate run, each under its progress bar."""

import dataclasses
from collections.abc import Sequence

import pandas as pd

from gates.common.progress import progress
from gates.compare.flips import Texts
from gates.compare.logits import compare_pairs
from gates.compare.noise import noise_floor
from gates.compare.tokens import (
    add_margins,
    compared_steps,
    find_divergences,
    flipped,
    margins_from_comparison,
)
from gates.engines.generation import generate, slot_lengths
from gates.engines.protocols import Engine
from gates.modes.gate.checks import batch
from gates.modes.gate.checks.peak import measuring_peak, rehearse, warm_up
from gates.modes.gate.checks.prefill import prefill_check
from gates.modes.gate.checks.throughput import throughput_check
from gates.modes.gate.checks.timing import Schedule, time_sides, timing_schedule
from gates.modes.gate.record import Generation, Record
from gates.results.result import BatchCheck, Divergence, NoiseFloor, PrefillCheck, ThroughputCheck
from gates.settings.policy import Policy
from gates.sides.baseline_cache import baseline_generation
from gates.sides.baseline_tokens import StoredTokens
from gates.sides.coverage import recording_calls
from gates.sides.job import Engines, Job, Side


def load(job: Job) -> tuple[Engines, Engine | None]:
    """Both sides, and the fp32 reference if the noise floor is asked for."""
    sessions = [slot_lengths(job.prompt_tokens, job.settings.generation)]
    sessions += [[len(row) + batch.STEPS for row in _batch_rows(job, side)] for side in job.sides]
    if job.settings.gate.throughput.enabled:
        schedule = _schedule(job)
        sessions.append([schedule.length] * max(schedule.batches))
    lengths = max(sessions, key=sum)
    if not job.settings.gate.noise_floor:
        return job.load(lengths), None

    from gates.engines.transformers.model import as_transformers

    reference = dataclasses.replace(job.baseline, policy=Policy(), model=as_transformers(job.baseline.model))
    job.require_memory([*job.sides, reference], lengths)
    return job.load(lengths), job.loader.engine(reference.model, Policy(), reference.device, "fp32 reference")


def record(job: Job, engines: Engines, reference: Engine | None, stored: StoredTokens | None) -> Record:
    """Let both sides generate, and compare their logits where a check or a flip needs them."""
    gate = job.settings.gate
    for engine in engines:
        warm_up(engine)
    with recording_calls(engines) as ran:
        baseline, candidate = _generate(job, engines, stored)
    texts = Texts(job.prompt_tokens, [each.tokens for each in baseline.sequences], job.text)
    divergences = find_divergences(baseline.sequences, candidate.sequences, texts)
    steps = compared_steps(baseline.sequences, divergences)

    comparison = floor = None
    if gate.name == "quality":
        with recording_calls(engines) as ran:
            comparison, floor = _compare(job, engines, reference, texts)
        steps = [len(tokens) for tokens in texts.sequences]
    elif gate.measure_quality or gate.noise_floor or gate.top_k.k:
        comparison, floor = _compare(job, engines, reference, texts)

    tie_margin = floor["margin"] if floor and floor["margin"] else gate.tie_margin
    _read_margins(job, engines, flipped(divergences), texts, comparison, tie_margin)
    return Record(baseline, candidate, texts, divergences, comparison, floor, tie_margin, steps, ran)


def _generate(job: Job, engines: Engines, stored: StoredTokens | None) -> tuple[Generation, Generation]:
    prompts, settings = job.prompt_tokens, job.settings.generation
    lengths, total = slot_lengths(prompts, settings), len(prompts) * settings.max_new_tokens
    with (
        progress("Generating with the baseline", total) as advance,
        measuring_peak(engines.baseline, lengths) as memory,
    ):
        sequences, recorded = (
            (stored.sequences, True) if stored else baseline_generation(job, engines.baseline, advance)
        )
        if recorded:
            rehearse(engines.baseline, prompts, settings)
    baseline = Generation(sequences, memory, not recorded)
    with (
        progress("Generating with the candidate", total) as advance,
        measuring_peak(engines.candidate, lengths) as memory,
    ):
        sequences = generate(engines.candidate, prompts, settings, job.model.end_tokens, advance)
    return baseline, Generation(sequences, memory, True)


def _compare(
    job: Job, engines: Engines, reference: Engine | None, texts: Texts
) -> tuple[pd.DataFrame, NoiseFloor | None]:
    pairs = [(engines.baseline, engines.candidate)]
    if reference:
        pairs += [(reference, engine) for engine in engines]
    batch_size, top_k = job.settings.generation.batch_size, job.settings.gate.top_k.k or 1
    with progress("Comparing logits", sum(map(len, texts.sequences))) as advance:
        sides, *from_fp32 = compare_pairs(pairs, texts.prompts, texts.sequences, batch_size, top_k, advance)
    return sides, noise_floor(*from_fp32) if from_fp32 else None


def _read_margins(
    job: Job,
    engines: Engines,
    flips: Sequence[Divergence],
    texts: Texts,
    comparison: pd.DataFrame | None,
    tie_margin: float,
) -> None:
    """Complete each of `flips`, replaying only those that `comparison` does not hold."""
    if comparison is not None:
        margins_from_comparison(flips, comparison, tie_margin)
    if unread := [flip for flip in flips if flip["margin"] is None]:
        with progress("Reading the margins", sum(flip["step"] + 1 for flip in unread)) as advance:
            add_margins(unread, engines, texts, job.settings.generation.batch_size, tie_margin, advance)


def check_batch(job: Job, engines: Engines) -> BatchCheck:
    with progress("Checking batch invariance"):
        sides = [
            batch.batch_side(engine, _batch_rows(job, side), job.model.context)
            for side, engine in zip(job.sides, engines, strict=True)
        ]
    return batch.batch_check(*sides)


def check_prefill(job: Job, engine: Engine) -> PrefillCheck:
    prompts, limit = job.prompt_tokens, job.settings.gate.prefill.max_relative_l2
    with progress("Comparing prefill with decode", sum(map(len, prompts))) as advance:
        return prefill_check(engine, prompts, job.settings.generation.batch_size, limit, advance)


def check_throughput(job: Job, engines: Engines, record: Record) -> ThroughputCheck:
    settings, timings = job.settings.gate.throughput, []
    if settings.enabled:
        schedule = _schedule(job)
        with progress("Timing", schedule.rounds) as advance:
            timings = time_sides(engines, job.prompt_tokens, schedule, advance)
    return throughput_check(engines, timings, [record.baseline.memory, record.candidate.memory], settings)


def _batch_rows(job: Job, side: Side) -> list[list[int]]:
    batch_size, model = job.settings.generation.batch_size, job.model
    return batch.batch_rows(job.prompt_tokens, batch_size, model.context, model.vocab_size, side.device)


def _schedule(job: Job) -> Schedule:
    settings, on_cpu = job.settings, any(side.device.type == "cpu" for side in job.sides)
    return timing_schedule(
        settings.gate.throughput, settings.generation.batch_size, job.model.context, on_cpu
    )
