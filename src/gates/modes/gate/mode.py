"""`mode=gate`: check the input, load both sides, generate, judge, and explain."""

from gates.common.errors import InputError
from gates.engines.protocols import Ability
from gates.modes.gate import stages
from gates.modes.gate.checks.prefill import require_long_prompt
from gates.modes.gate.judging import judge_outputs
from gates.modes.gate.recording import record_sides
from gates.modes.gate.verdict import gate_result
from gates.results.result import Gates, Result, promotes
from gates.sides import baseline_tokens, coverage
from gates.sides.job import Job


def run_gate(job: Job) -> Result:
    gate = job.settings.gate
    require_checkable(job)
    stored = None if gate.baseline_tokens is None else baseline_tokens.load_tokens(job, gate.baseline_tokens)

    engines, reference = stages.load(job)
    coverage.require_applied(job, engines)
    record = record_sides(job, engines, reference, stored)

    judged = judge_outputs(record.outputs, gate)
    gates: Gates = {"tokens": judged["tokens"], "batch": stages.check_batch(job, engines), **judged}
    if gate.prefill.enabled:
        gates["prefill"] = stages.check_prefill(job, engines.candidate)
    if promotes(gates):
        coverage.require_decode_compared(job, record.steps)
        baseline_ran = not record.recalled or gate.name == "quality"
        coverage.require_compared(job, engines, record.ran, baseline_ran=baseline_ran)
    gates["throughput"] = stages.check_throughput(job, engines, record)

    result = gate_result(job, engines, record, gates)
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
        "gate.top_k.k": (gate.top_k.k, Ability.LOGITS),
    }
    for check, (asked, ability) in needs.items():
        for side in job.sides if asked else ():
            side.require(ability, check, "Choose another gate, or another side.")
    coverage.require_decode_step(job)
    if gate.prefill.enabled:
        require_long_prompt(job.prompt_tokens)
    if gate.top_k.k and gate.top_k.k > job.model.vocab_size:
        raise InputError(
            f"gate.top_k.k={gate.top_k.k} is more than the model's {job.model.vocab_size} tokens. Lower it."
        )
    if gate.save_baseline_tokens is not None:
        baseline_tokens.require_writable(gate.save_baseline_tokens)
