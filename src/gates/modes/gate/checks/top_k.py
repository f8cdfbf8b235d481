"""The top-k check: at every step, both sides have the same k best ids in the same order."""

from gates.common.errors import InputError
from gates.common.text import counted
from gates.compare.logits import finite_steps
from gates.compare.measures import finite_or_none
from gates.engines.protocols import Ability
from gates.modes.gate.checks.spec import CheckSpec, Need, Outcome
from gates.modes.gate.observations import Evidence
from gates.results.quality import TopKCheck
from gates.sides.job import Job


def _judge(seen: Evidence, decides: bool) -> Outcome:
    comparison, settings = seen.outputs.scores, seen.gate.top_k
    assert settings.k is not None
    steps, limit = finite_steps(comparison), settings.max_score_error
    mismatched = len(comparison) - int(steps.top_k_equal.sum())
    error = finite_or_none(steps.top_k_error.max())
    scores = "" if error is None else f", and their logits are off by up to {error:.3g}"
    if scores and limit is not None:
        scores += f" (limit {limit:g})"
    check: TopKCheck = {
        "passed": mismatched == 0 and error is not None and (limit is None or error <= limit),
        "decides": decides,
        "summary": (
            f"The ordered top-{settings.k} ids differ at {mismatched:,} of "
            f"{counted(len(comparison), 'step')}{scores}."
        ),
        "k": settings.k,
        "steps": len(comparison),
        "mismatched_steps": mismatched,
        "max_score_error": error,
        "limit": limit,
    }
    return Outcome(check)


def _require(job: Job) -> None:
    job.require(Ability.LOGITS, "gate.top_k.k")
    if (k := job.settings.gate.top_k.k or 0) > job.vocab_size:
        raise InputError(f"gate.top_k.k={k} is more than the model's {job.vocab_size} tokens. Lower it.")


CHECK = CheckSpec("top_k", _judge, Need.SCORES, asked=lambda gate: bool(gate.top_k.k), require=_require)
