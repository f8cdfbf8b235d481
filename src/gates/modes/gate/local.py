"""A gate in which both sides are engines in this process."""

import dataclasses

from gates.common.progress import progress
from gates.engines.engine import Engine, slot_lengths
from gates.modes.gate.checks import batch
from gates.modes.gate.checks.artifact import artifact_check
from gates.modes.gate.checks.experts import compare_experts
from gates.modes.gate.checks.float16 import float16_differences
from gates.modes.gate.checks.prefill import prefill_check
from gates.modes.gate.checks.throughput import throughput_check
from gates.modes.gate.checks.timing import Schedule, time_sides, timing_schedule
from gates.modes.gate.judging import judge_outputs
from gates.modes.gate.recording import Checked, Record, record_sides, require_covered
from gates.results.artifact import ArtifactDifference
from gates.results.batch import BatchCheck
from gates.results.quality import PrefillCheck
from gates.results.result import Gates
from gates.results.throughput import ThroughputCheck
from gates.settings.side import SideSettings
from gates.sides import coverage
from gates.sides.job import Job
from gates.sides.loading import Engines, load_engines
from gates.sides.side import Side
from gates.sides.tokens_file import StoredTokens


def check_local(job: Job, stored: StoredTokens | None, differences: list[ArtifactDifference]) -> Checked:
    """`differences` are those that showed before loading."""
    gate = job.settings.gate
    engines, reference = _load(job)
    coverage.require_applied(job, engines)
    record = record_sides(job, engines, reference, stored)

    judged = judge_outputs(record.outputs, gate)
    gates: Gates = {"tokens": judged["tokens"], "batch": _check_batch(job, engines, record), **judged}
    if gate.prefill.enabled:
        gates["prefill"] = _check_prefill(job, engines.candidate)
    sequences = record.outputs.texts.sequences
    compared = [tokens[:steps] for tokens, steps in zip(sequences, record.steps, strict=True)]
    experts = compare_experts(job, engines, compared, record.logs)
    overflows = float16_differences(job, engines, sequences)
    gates["artifact"] = artifact_check([*differences, *overflows, *experts.differences], gate)
    require_covered(job, engines, record, gates)
    gates["throughput"] = _check_throughput(job, engines, record)
    return Checked(engines, record, gates, routing=experts.routing)


def _load(job: Job) -> tuple[Engines, Engine | None]:
    """Both sides, and the fp32 reference if the noise floor is asked for."""
    sessions = [slot_lengths(job.prompt_tokens, job.settings.generation)]
    sessions += [[len(row) + batch.STEPS for row in batch_rows(job, side)] for side in job.sides]
    if job.settings.gate.throughput.enabled:
        schedule = _schedule(job)
        sessions.append([schedule.length] * max(schedule.batches))
    lengths = max(sessions, key=sum)
    if not job.settings.gate.noise_floor:
        return load_engines(job, lengths), None
    # It rounds what the checkpoint declares, unless the baseline is told not to.
    inputs, cache = job.baseline.policy.activations, job.baseline.policy.kv_cache
    stored = SideSettings(
        activations=inputs if inputs == "bf16" else "stored", kv_cache=cache if cache == "bf16" else "stored"
    )
    reference = dataclasses.replace(job.baseline.in_transformers(stored), name="fp32 reference")
    return load_engines(job, lengths, [reference]), reference.engine()


def _check_batch(job: Job, engines: Engines, record: Record) -> BatchCheck:
    with progress("Checking batch invariance"):
        sides = [
            batch.batch_side(engine, batch_rows(job, side), job.model.context, problems)
            for side, engine, problems in zip(job.sides, engines, record.problems, strict=True)
        ]
    return batch.batch_check(*sides)


def _check_prefill(job: Job, engine: Engine) -> PrefillCheck:
    prompts, limit = job.prompt_tokens, job.settings.gate.prefill.max_relative_l2
    with progress("Comparing prefill with decode", sum(map(len, prompts))) as advance:
        return prefill_check(engine, prompts, job.settings.generation.batch_size, limit, advance)


def _check_throughput(job: Job, engines: Engines, record: Record) -> ThroughputCheck:
    settings, timings = job.settings.gate.throughput, []
    if settings.enabled:
        schedule = _schedule(job, all(engine.graphs for engine in engines))
        with progress("Timing", schedule.rounds) as advance:
            timings = time_sides(engines, job.prompt_tokens, schedule, advance)
    return throughput_check(engines, timings, record.memories, settings)


def batch_rows(job: Job, side: Side) -> list[list[int]]:
    batch_size, model = job.settings.generation.batch_size, job.model
    return batch.batch_rows(job.prompt_tokens, batch_size, model.context, job.vocab_size, side.device)


def _schedule(job: Job, graphs: bool = False) -> Schedule:
    settings, on_cpu = job.settings, any(side.device.type == "cpu" for side in job.sides)
    return timing_schedule(
        settings.gate.throughput, settings.generation.batch_size, job.model.context, on_cpu, graphs
    )
