"""One run: check the input, load both sides, generate, judge, and explain."""

from collections.abc import Sequence
from pathlib import Path

import torch

from gates import baseline_tokens, stages
from gates.checks import coverage
from gates.checks.explanation import explain
from gates.checks.flips import Texts
from gates.checks.prefill import require_long_prompt
from gates.checks.quality import NOT_MEASURED, quality_check, top_k_check
from gates.checks.tokens import compared_steps, find_divergences, flipped, tokens_check
from gates.errors import InputError
from gates.job import Job
from gates.results import Gates, Result, promotes
from gates.settings.run import Settings
from gates.summary import first_not_finite, prompt_results, quality_notes, verdict_summary


def run(settings: Settings, folder: Path, arguments: Sequence[str] = ()) -> Result:
    """Raises `InputError` for bad input, and lets faults through.

    `arguments` are those of `python -m gates` that repeat this run, for the commands that a rejection prints.
    """
    job = Job(settings, folder)
    if settings.mode == "trace":
        from gates.trace.mode import run_trace

        return run_trace(job)
    if settings.mode == "search":
        from gates.search.mode import run_search

        return run_search(job)
    with torch.no_grad():
        return run_gate(job, arguments)


def fingerprints(settings: Settings) -> dict[str, str]:
    """What `run` would record under `fingerprints`, without loading any weights."""
    return Job(settings, Path()).fingerprints()


def run_gate(job: Job, arguments: Sequence[str] = ()) -> Result:
    gate = job.settings.gate
    strict = gate.name == "strict"

    _require_checkable(job)
    stored = None if gate.baseline_tokens is None else baseline_tokens.load_tokens(job, gate.baseline_tokens)
    engines, reference = stages.load(job)
    coverage.require_applied(job, engines)

    with coverage.recording_calls(engines) as ran_generating:
        baseline, candidate = stages.generate_sides(job, engines, stored)
    texts = Texts(job.prompt_tokens, [each.tokens for each in baseline.sequences], job.text)
    divergences = find_divergences(baseline.sequences, candidate.sequences, texts)

    comparison = floor = None
    with coverage.recording_calls(engines) as ran_comparing:
        if not strict or gate.measure_quality or gate.noise_floor or gate.top_k.k:
            comparison, floor = stages.compare_sides(job, engines, reference, texts)
    del reference
    noise_margin = (floor and floor["margin"]) or None
    tie_margin = gate.tie_margin if noise_margin is None else noise_margin
    stages.read_margins(job, engines, flipped(divergences), texts, comparison, tie_margin)
    broken_at = first_not_finite(baseline.sequences, candidate.sequences, comparison)

    tokens = tokens_check(baseline.sequences, divergences, decides=strict)
    gates: Gates = {
        "tokens": tokens,
        "batch": stages.check_batch(job, engines),
        "quality": NOT_MEASURED.copy(),
    }
    quality = None
    if comparison is not None:
        # Logits that are not finite reject, whichever check comes upon them.
        decides, finite = not strict or broken_at is not None, broken_at is None
        gates["quality"] = quality = quality_check(
            comparison, gate.quality, texts, tie_margin, decides, finite
        )
        if gate.top_k.k:
            gates["top_k"] = top_k_check(comparison, gate.top_k)
    if gate.prefill.enabled:
        gates["prefill"] = stages.check_prefill(job, engines.candidate)

    steps = compared_steps(baseline.sequences, divergences) if strict else list(map(len, texts.sequences))
    if promotes(gates):
        coverage.require_decode_compared(job, steps)
        ran = ran_generating if strict else ran_comparing
        coverage.require_compared(job, engines, ran, baseline_ran=not strict or baseline.generated)
    gates["throughput"] = stages.check_throughput(job, engines, [baseline.memory, candidate.memory])

    promoted = promotes(gates)
    result = job.result("promote" if promoted else "reject", verdict_summary(gates, job.control), engines)
    result["gates"] = gates
    result["tokens_compared"] = sum(steps)
    result["prompts"] = prompt_results(job, baseline.sequences, candidate.sequences, divergences, comparison)
    result["baseline"]["cached"] = not baseline.generated and stored is None
    result["notes"] += quality_notes(job, gates)
    if stored:
        result["notes"].append(stored.note)
    if floor:
        result["noise_floor"] = floor
        if floor["margin"] == 0:
            result["notes"].append("The baseline runs in fp32 itself, so it has no noise to class flips by.")
    if gate.save_baseline_tokens is not None:
        result["notes"].append(stages.save_baseline(job, gate.save_baseline_tokens, baseline.sequences))
    if not (tokens if strict else gates["quality"])["passed"] or broken_at:
        flips = quality["flips"] if quality and not strict else flipped(divergences)
        if explanation := explain(flips, broken_at, noise_margin, gate, arguments):
            result["explanation"] = explanation
    return result


def _require_checkable(job: Job) -> None:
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
