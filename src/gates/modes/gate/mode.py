"""`mode=gate`: check the input, load both sides, generate, judge, and explain."""

from gates.common.errors import InputError
from gates.engines.protocols import Ability
from gates.modes.gate.checks.artifact import add_artifact, known_differences
from gates.modes.gate.checks.prefill import require_long_prompt
from gates.modes.gate.early import early_rejection
from gates.modes.gate.local import check_local
from gates.modes.gate.verdict import gate_result
from gates.results.result import Result
from gates.sides import coverage
from gates.sides.job import Job
from gates.sides.tokens_file import TOKENS_FILE, load_tokens, save_tokens


def run_gate(job: Job) -> Result:
    gate = job.settings.gate
    require_checkable(job)
    name = gate.baseline_tokens
    stored = None if name is None else load_tokens(name, job.baseline, job.workload, job.arguments)
    differences = known_differences(job)
    if rejection := early_rejection(job, differences):
        return rejection

    if job.served:
        from gates.modes.gate.served import check_served

        runners, record, gates, notes, routing = check_served(job, stored, differences)
    else:
        runners, record, gates, notes, routing = check_local(job, stored, differences)
    result = gate_result(job, runners, record, gates)
    add_artifact(result, gates["artifact"])
    result["notes"] += notes
    if routing:
        result["routing"] = routing
        result["notes"].append(routing["summary"])
    if other := [
        each
        for each in gates["artifact"]["differences"]
        if each["name"] == "model" and "model" not in gate.allow
    ]:
        result["summary"] = other[0]["summary"]  # its tokens and logits are no damage
        result.pop("explanation", None)
    if stored:
        result["notes"].append(stored.note)
    if gate.save_baseline_tokens is not None:
        note = save_tokens(gate.save_baseline_tokens, job.baseline, job.workload, record.outputs.baseline)
        result["notes"].append(note)
    return result


def require_checkable(job: Job) -> None:
    gate = job.settings.gate
    limits = gate.quality.max_relative_l2, gate.quality.max_abs_error, gate.quality.max_mean_kl
    needs = {
        "gate=quality": (gate.name == "quality" and limits != (None,) * len(limits), Ability.LOGITS),
        "gate.top_k.k": (gate.top_k.k, Ability.LOGITS),
        "gate.noise_floor": (gate.noise_floor, Ability.LOGITS),
        "gate.prefill.enabled": (gate.prefill.enabled, Ability.SESSIONS),
    }
    for check, (asked, ability) in needs.items():
        for side in job.sides if asked else ():
            side.require(ability, check, "Use gate=release without it, which judges a server by its top k.")
    if job.served:
        from gates.modes.gate.served import require_servable

        require_servable(job)
    coverage.require_decode_step(job)
    if gate.prefill.enabled:
        require_long_prompt(job.prompt_tokens)
    if gate.top_k.k and gate.top_k.k > job.vocab_size:
        raise InputError(
            f"gate.top_k.k={gate.top_k.k} is more than the model's {job.vocab_size} tokens. Lower it."
        )
    if gate.save_baseline_tokens is not None:
        TOKENS_FILE.require_writable(gate.save_baseline_tokens)
