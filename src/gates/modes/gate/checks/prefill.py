"""The prefill check: a prompt read at once gives the logits that it gives token by token."""

import torch

from gates.common.errors import InputError
from gates.common.progress import progress
from gates.common.text import counted
from gates.compare.measures import finite_or_none, relative_l2
from gates.engines.engine import Engine
from gates.engines.protocols import Ability, Advance, Tokens
from gates.modes.gate.checks.spec import CheckSpec, Need, Outcome
from gates.modes.gate.observations import Observations
from gates.results.quality import PrefillCheck
from gates.sides.job import Job


def _require(job: Job) -> None:
    job.require(Ability.SESSIONS, "gate.prefill.enabled")
    if all(len(prompt) < 2 for prompt in job.prompt_tokens):
        raise InputError(
            "gate.prefill.enabled=true needs a prompt of two tokens or more, or nothing is decoded. "
            "Add one, or switch the check off."
        )


def prefill_check(
    engine: Engine, prompts: Tokens, batch_size: int, limit: float, on_progress: Advance
) -> PrefillCheck:
    prompts = [prompt for prompt in prompts if len(prompt) > 1]
    at_once = engine.open([max(map(len, prompts))])
    errors, equal = [], []
    firsts, rests = [prompt[:1] for prompt in prompts], [[*prompt[1:], 0] for prompt in prompts]
    for step, live, decoded in engine.score(firsts, rests, batch_size):
        for row, index in enumerate(live):
            if step == len(prompts[index]) - 1:
                prefilled = at_once.prefill(0, prompts[index], 0)
                errors.append(relative_l2(prefilled.logits, decoded.logits[row : row + 1]))
                equal.append(prefilled.tokens == decoded.tokens[row])
        on_progress(len(live))
    worst = finite_or_none(torch.cat(errors).max().item())
    if worst is None:
        summary = "The candidate's logits are not finite."
    else:
        summary = (
            f"On {counted(len(prompts), 'prompt')}, the candidate's prefill and decode differ by a "
            f"relative L2 of up to {worst:.3g} (limit {limit:g})."
        )
        rounded = engine.describe().rounds_inputs or any(each.kv_cache == "fp8" for each in engine.placements)
        if worst > limit and rounded:
            summary += (
                " Rounding to 8 bits magnifies such differences: to check the weights alone, set "
                "policy.activations=bf16 policy.kv_cache=bf16."
            )
    return {
        "passed": worst is not None and worst <= limit,
        "decides": True,
        "summary": summary,
        "prompts": len(prompts),
        "relative_l2": worst,
        "argmax_equal": bool(torch.cat(equal).all()),
        "limit": limit,
    }


def _judge(seen: Observations, decides: bool) -> Outcome:
    workload, engine, limit = seen.job.workload, seen.records[1].engine, seen.gate.prefill.max_relative_l2
    with progress("Comparing prefill with decode", sum(map(len, workload.prompts))) as advance:
        return Outcome(prefill_check(engine, workload.prompts, workload.settings.batch_size, limit, advance))


CHECK = CheckSpec("prefill", _judge, Need.RUNNERS, asked=lambda gate: gate.prefill.enabled, require=_require)
