"""One run: check the input, load both sides, generate, judge, and explain."""

from collections.abc import Sequence
from pathlib import Path

import torch

from gates.common.errors import InputError
from gates.compare.quality import NOT_MEASURED, quality_check, top_k_check
from gates.compare.tokens import tokens_check
from gates.modes.gate import stages
from gates.modes.gate.checks.prefill import require_long_prompt
from gates.modes.gate.record import Record
from gates.modes.gate.verdict import gate_result
from gates.results.result import Gates, Result, promotes
from gates.settings.run import Settings
from gates.sides import baseline_tokens, coverage
from gates.sides.job import Engines, Job


def run(settings: Settings, folder: Path, arguments: Sequence[str] = ()) -> Result:
    """Raises `InputError` for bad input, and lets faults through.

    `arguments` are those of `python -m gates` that repeat this run, for the commands that a rejection prints.
    """
    job = Job(settings, folder)
    if settings.mode == "trace":
        from gates.modes.trace.mode import run_trace

        return run_trace(job)
    if settings.mode == "search":
        from gates.modes.search.mode import run_search

        return run_search(job)
    with torch.no_grad():
        return run_gate(job, arguments)


def fingerprints(settings: Settings) -> dict[str, str]:
    """What `run` would record under `fingerprints`, without loading any weights."""
    return Job(settings, Path()).fingerprints()


def run_gate(job: Job, arguments: Sequence[str] = ()) -> Result:
    gate = job.settings.gate
    require_checkable(job)
    stored = None if gate.baseline_tokens is None else baseline_tokens.load_tokens(job, gate.baseline_tokens)

    engines, reference = stages.load(job)
    coverage.require_applied(job, engines)
    record = stages.record(job, engines, reference, stored)

    gates = _judge(job, engines, record)
    if promotes(gates):
        coverage.require_decode_compared(job, record.steps)
        baseline_ran = record.baseline.generated or gate.name == "quality"
        coverage.require_compared(job, engines, record.ran, baseline_ran=baseline_ran)
    gates["throughput"] = stages.check_throughput(job, engines, record)

    result = gate_result(job, engines, record, gates, arguments)
    if stored:
        result["notes"].append(stored.note)
    if gate.save_baseline_tokens is not None:
        note = baseline_tokens.save_tokens(job, gate.save_baseline_tokens, record.baseline.sequences)
        result["notes"].append(note)
    return result


def _judge(job: Job, engines: Engines, record: Record) -> Gates:
    gate = job.settings.gate
    gates: Gates = {
        "tokens": tokens_check(record.baseline.sequences, record.divergences, decides=gate.name == "strict"),
        "batch": stages.check_batch(job, engines),
        "quality": NOT_MEASURED.copy(),
    }
    if record.comparison is not None:
        finite = record.broken_at is None
        decides = gate.name == "quality" or not finite  # a NaN rejects, whichever pass comes upon it
        gates["quality"] = quality_check(
            record.comparison, gate.quality, record.texts, record.tie_margin, decides, finite
        )
        if gate.top_k.k:
            gates["top_k"] = top_k_check(record.comparison, gate.top_k)
    if gate.prefill.enabled:
        gates["prefill"] = stages.check_prefill(job, engines.candidate)
    return gates


def require_checkable(job: Job) -> None:
    gate, prompts = job.settings.gate, job.prompt_tokens
    coverage.require_decode_step(job)
    if gate.prefill.enabled:
        require_long_prompt(prompts)
    if gate.top_k.k and gate.top_k.k > job.model.vocab_size:
        raise InputError(
            f"gate.top_k.k={gate.top_k.k} is more than the model's {job.model.vocab_size} tokens. Lower it."
        )
    if gate.save_baseline_tokens is not None:
        baseline_tokens.require_writable(gate.save_baseline_tokens)
