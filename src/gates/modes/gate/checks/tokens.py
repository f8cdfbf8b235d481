"""The tokens check: both sides generate as many sequences, of equal length, with equal ids."""

from collections.abc import Sequence

from gates.common.text import counted
from gates.compare.divergence import compared_steps
from gates.engines.protocols import Generated
from gates.modes.gate.checks.spec import CheckSpec, Need, Outcome
from gates.modes.gate.observations import Evidence
from gates.results.result import Divergence, TokensCheck


def tokens_check(
    baseline: Sequence[Generated], divergences: Sequence[Divergence | None], decides: bool
) -> TokensCheck:
    found = [each for each in divergences if each]
    compared = sum(compared_steps(baseline, divergences))
    prompts = counted(len(divergences), "prompt")
    passed = not found and compared > 0
    flip_rate = 1 - 0.05 ** (1 / compared) if passed else None
    if found:
        summary = f"Tokens differ on {len(found)} of {prompts}; {_describe(found[0])}."
    else:
        summary = f"Both sides generate the same {counted(compared, 'token')} on {prompts}."
    if decides and flip_rate:
        summary += f" At 95%, at most {100 * flip_rate:.2g}% of tokens flip."
    return {
        "passed": passed,
        "decides": decides,
        "summary": summary,
        "first_divergence": found[0] if found else None,
        "compared": compared,
        "matching_prompts": len(divergences) - len(found),
        "max_flip_rate": flip_rate,
    }


def _describe(divergence: Divergence) -> str:
    where = f"at prompt {divergence['prompt']}, step {divergence['step']}"
    if divergence["reason"] == "not_finite":
        return f"{where}, the logits are not finite"
    if divergence["reason"] == "length":
        ended = "baseline" if divergence["baseline_token"] is None else "candidate"
        return f"{where}, only the {ended} has ended"
    margin = "" if divergence["margin"] is None else f" (margin {divergence['margin']:.3g})"
    return f"{where}, {divergence['baseline_text']!r} becomes {divergence['candidate_text']!r}{margin}"


def _judge(seen: Evidence, decides: bool) -> Outcome:
    return Outcome(tokens_check(seen.outputs.baseline, seen.outputs.divergences, decides))


CHECK = CheckSpec(
    "tokens",
    _judge,
    Need.TOKENS,
    decides=["strict"],
    placeholder={"first_divergence": None, "compared": 0, "matching_prompts": 0},
)
