"""The stages of a gate run that drive the engines themselves, each under its progress bar."""

import dataclasses

from gates.common.progress import progress
from gates.engines.driving import slot_lengths
from gates.engines.engine import Engine
from gates.engines.protocols import Runner
from gates.modes.gate.checks import batch
from gates.modes.gate.checks.prefill import prefill_check
from gates.modes.gate.checks.throughput import throughput_check
from gates.modes.gate.checks.timing import Schedule, time_sides, timing_schedule
from gates.modes.gate.recording import Record
from gates.results.result import BatchCheck, PrefillCheck, ThroughputCheck
from gates.settings.policy import Policy
from gates.sides.job import Job
from gates.sides.loading import Engines, load_engines
from gates.sides.side import Side


def load(job: Job) -> tuple[Engines, Runner | None]:
    """Both sides, and the fp32 reference if the noise floor is asked for."""
    sessions = [slot_lengths(job.prompt_tokens, job.settings.generation)]
    sessions += [[len(row) + batch.STEPS for row in _batch_rows(job, side)] for side in job.sides]
    if job.settings.gate.throughput.enabled:
        schedule = _schedule(job)
        sessions.append([schedule.length] * max(schedule.batches))
    lengths = max(sessions, key=sum)
    if not job.settings.gate.noise_floor:
        return load_engines(job, lengths), None
    reference = dataclasses.replace(job.baseline.in_transformers(Policy()), name="fp32 reference")
    return load_engines(job, lengths, [reference]), reference.load()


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
    return throughput_check(engines, timings, record.memories, settings)


def _batch_rows(job: Job, side: Side) -> list[list[int]]:
    batch_size, model = job.settings.generation.batch_size, job.model
    return batch.batch_rows(job.prompt_tokens, batch_size, model.context, model.vocab_size, side.device)


def _schedule(job: Job) -> Schedule:
    settings, on_cpu = job.settings, any(side.device.type == "cpu" for side in job.sides)
    return timing_schedule(
        settings.gate.throughput, settings.generation.batch_size, job.model.context, on_cpu
    )
