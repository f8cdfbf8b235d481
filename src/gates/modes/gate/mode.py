"""`mode=gate`: check the input, load both sides, generate, judge, and explain."""

import dataclasses

from gates.common.errors import InputError
from gates.common.progress import progress
from gates.engines.engine import Engine, slot_lengths
from gates.engines.protocols import Ability
from gates.modes.gate.checks import batch
from gates.modes.gate.checks.artifact import add_artifact, artifact_check, known_differences
from gates.modes.gate.checks.experts import compare_experts
from gates.modes.gate.checks.float16 import float16_differences
from gates.modes.gate.checks.prefill import prefill_check, require_long_prompt
from gates.modes.gate.checks.throughput import throughput_check
from gates.modes.gate.checks.timing import Schedule, time_sides, timing_schedule
from gates.modes.gate.early import early_rejection
from gates.modes.gate.judging import judge_outputs
from gates.modes.gate.recording import Record, record_sides
from gates.modes.gate.verdict import gate_result
from gates.results.batch import BatchCheck
from gates.results.quality import PrefillCheck
from gates.results.result import Gates, Result, promotes
from gates.results.throughput import ThroughputCheck
from gates.settings.policy import Policy
from gates.sides import baseline_tokens, coverage
from gates.sides.job import Job
from gates.sides.loading import Engines, load_engines
from gates.sides.side import Side


def run_gate(job: Job) -> Result:
    gate = job.settings.gate
    require_checkable(job)
    stored = None if gate.baseline_tokens is None else baseline_tokens.load_tokens(job, gate.baseline_tokens)
    differences = known_differences(job)
    if rejection := early_rejection(job, differences):
        return rejection

    engines, reference = _load(job)
    coverage.require_applied(job, engines)
    record = record_sides(job, engines, reference, stored)

    judged = judge_outputs(record.outputs, gate)
    gates: Gates = {"tokens": judged["tokens"], "batch": _check_batch(job, engines), **judged}
    if gate.prefill.enabled:
        gates["prefill"] = _check_prefill(job, engines.candidate)
    sequences = record.outputs.texts.sequences
    compared = [tokens[:steps] for tokens, steps in zip(sequences, record.steps, strict=True)]
    experts = compare_experts(*engines, job.prompt_tokens, compared)
    differences += [*float16_differences(job, engines, sequences), *experts.differences]
    gates["artifact"] = artifact_check(differences, gate)
    if promotes(gates):
        coverage.require_decode_compared(job, record.steps)
        baseline_ran = not record.recalled or gate.logits_decide
        coverage.require_compared(job, engines, record.ran, baseline_ran=baseline_ran)
    gates["throughput"] = _check_throughput(job, engines, record)

    result = gate_result(job, engines, record, gates)
    add_artifact(result, gates["artifact"])
    result["notes"] += experts.notes
    if stored:
        result["notes"].append(stored.note)
    if gate.save_baseline_tokens is not None:
        note = baseline_tokens.save_tokens(job, gate.save_baseline_tokens, record.outputs.baseline)
        result["notes"].append(note)
    return result


def require_checkable(job: Job) -> None:
    gate = job.settings.gate
    needs = {
        "The batch check": (True, Ability.SESSIONS),
        "gate=quality": (gate.name == "quality", Ability.LOGITS),
        "gate=release": (gate.name == "release", Ability.LOGITS),
        "gate.top_k.k": (gate.top_k.k, Ability.LOGITS),
    }
    for check, (asked, ability) in needs.items():
        for side in job.sides if asked else ():
            side.require(ability, check, "Choose another gate, or another side.")
    coverage.require_decode_step(job)
    if gate.prefill.enabled:
        require_long_prompt(job.prompt_tokens)
    if gate.top_k.k and gate.top_k.k > job.vocab_size:
        raise InputError(
            f"gate.top_k.k={gate.top_k.k} is more than the model's {job.vocab_size} tokens. Lower it."
        )
    if gate.save_baseline_tokens is not None:
        baseline_tokens.require_writable(gate.save_baseline_tokens)


def _load(job: Job) -> tuple[Engines, Engine | None]:
    """Both sides, and the fp32 reference if the noise floor is asked for."""
    sessions = [slot_lengths(job.prompt_tokens, job.settings.generation)]
    sessions += [[len(row) + batch.STEPS for row in _batch_rows(job, side)] for side in job.sides]
    if job.settings.gate.throughput.enabled:
        schedule = _schedule(job)
        sessions.append([schedule.length] * max(schedule.batches))
    lengths = max(sessions, key=sum)
    if not job.settings.gate.noise_floor:
        return load_engines(job, lengths), None
    # It rounds what the checkpoint declares, unless the baseline is told not to.
    inputs, cache = job.baseline.policy.activations, job.baseline.policy.kv_cache
    stored = Policy(
        activations=inputs if inputs == "bf16" else "stored", kv_cache=cache if cache == "bf16" else "stored"
    )
    reference = dataclasses.replace(job.baseline.in_transformers(stored), name="fp32 reference")
    return load_engines(job, lengths, [reference]), reference.engine()


def _check_batch(job: Job, engines: Engines) -> BatchCheck:
    with progress("Checking batch invariance"):
        sides = [
            batch.batch_side(engine, _batch_rows(job, side), job.model.context)
            for side, engine in zip(job.sides, engines, strict=True)
        ]
    return batch.batch_check(*sides)


def _check_prefill(job: Job, engine: Engine) -> PrefillCheck:
    prompts, limit = job.prompt_tokens, job.settings.gate.prefill.max_relative_l2
    with progress("Comparing prefill with decode", sum(map(len, prompts))) as advance:
        return prefill_check(engine, prompts, job.settings.generation.batch_size, limit, advance)


def _check_throughput(job: Job, engines: Engines, record: Record) -> ThroughputCheck:
    settings, timings = job.settings.gate.throughput, []
    if settings.enabled:
        schedule = _schedule(job)
        with progress("Timing", schedule.rounds) as advance:
            timings = time_sides(engines, job.prompt_tokens, schedule, advance)
    return throughput_check(engines, timings, record.memories, settings)


def _batch_rows(job: Job, side: Side) -> list[list[int]]:
    batch_size, model = job.settings.generation.batch_size, job.model
    return batch.batch_rows(job.prompt_tokens, batch_size, model.context, job.vocab_size, side.device)


def _schedule(job: Job) -> Schedule:
    settings, on_cpu = job.settings, any(side.device.type == "cpu" for side in job.sides)
    return timing_schedule(
        settings.gate.throughput, settings.generation.batch_size, job.model.context, on_cpu
    )
