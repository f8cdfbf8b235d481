"""The release check: mean KL is within a budget with known confidence, and no prompt or depth is ruined."""

import math
from collections.abc import Iterator

import pandas as pd

from gates.common.text import counted
from gates.compare.confidence import Estimate, estimate_mean
from gates.compare.logits import finite_steps, kl_by_depth
from gates.engines.protocols import Tokens
from gates.modes.gate.checks.regression import regression_check
from gates.modes.gate.checks.spec import CheckSpec, Need, Outcome
from gates.modes.gate.observations import Evidence
from gates.results.quality import Band
from gates.results.release import (
    BAND_FACTOR,
    LEAST_BAND_STEPS,
    LEAST_PROMPTS,
    LEAST_STEPS,
    PROMPT_FACTOR,
    Doubt,
    ReleaseCheck,
    budget_of,
    diluted_kl,
    inconclusive,
)

# Where two sides' top k share little, both put nearly all into "the rest", and the bound sees no difference.
LEAST_COVERED, LEAST_COVERED_IN_A_PROMPT = 0.8, 0.5


def release_check(
    comparison: pd.DataFrame,
    prompts: Tokens,
    budget: float,
    finite: bool = True,
    ratio: float | None = None,
    noise: float = 0.0,
) -> ReleaseCheck:
    """With `ratio`, each KL is a lower bound, and at least that share of the full KL."""
    steps = finite_steps(comparison)
    distinct = steps[steps.prompt.isin(_first_of_each(prompts))]
    by_prompt, means = distinct.groupby("prompt").kl, steps.groupby("prompt").kl.mean()
    bands = kl_by_depth(distinct, prompts)
    check: ReleaseCheck = {
        "passed": False,
        "decides": True,
        "summary": "",
        "inconclusive": False,
        "prompts_needed": None,
        "max_mean_kl": budget,
        "prompts": by_prompt.ngroups,
        "steps": len(distinct),
        "mean_kl": float(distinct.kl.mean()) if len(distinct) else None,
        "interval": None,
        "standard_error": None,
        "worst_prompt": int(means.idxmax()) if len(means) else None,
        "worst_prompt_kl": float(means.max()) if len(means) else None,
        "worst_band": max(bands, key=lambda band: band["mean_kl"], default=None),
        "bound_ratio": ratio,
        "baseline_noise": noise,
    }
    if not finite or distinct.empty:
        return check | {"summary": "KL cannot be judged without finite logits at every step."}
    if check["prompts"] < LEAST_PROMPTS or check["steps"] < LEAST_STEPS:
        return inconclusive(check, [_too_little(check, repeats=len(distinct) < len(steps))])

    mean = estimate_mean(by_prompt.sum().to_numpy(), by_prompt.count().to_numpy())
    check["interval"], check["standard_error"] = [mean.low, mean.high], mean.error
    if faults := list(_faults(check, mean, bands)):
        return check | {"summary": " ".join(faults)}
    if doubts := [*_doubts(check, mean, bands), *(_uncovered(steps) if ratio else ())]:
        return inconclusive(check, doubts)
    return check | {"passed": True, "summary": f"{_measured(check, mean)}, within {_budget(check)}."}


def _first_of_each(prompts: Tokens) -> list[int]:
    return list({tuple(prompt): index for index, prompt in reversed(list(enumerate(prompts)))}.values())


def _faults(check: ReleaseCheck, mean: Estimate, bands: list[Band]) -> Iterator[str]:
    """A lower bound rejects as it stands, without its ratio. A mean beyond the budget is the whole cause."""
    budget = budget_of(check)
    if mean.low > budget:
        yield f"{_measured(check, mean)}, beyond {_plain_budget(check)}."
        return
    if (check["worst_prompt_kl"] or 0) > PROMPT_FACTOR * budget:
        yield f"{_worst_prompt(check)}, beyond {PROMPT_FACTOR} times {_plain_budget(check)}."
    worst = max(bands, key=diluted_kl)
    if diluted_kl(worst) > BAND_FACTOR * budget:
        yield f"{_band(worst)}, beyond {BAND_FACTOR} times {_plain_budget(check)}."


def _doubts(check: ReleaseCheck, mean: Estimate, bands: list[Band]) -> Iterator[Doubt]:
    budget, count = budget_of(check), check["prompts"]
    allowed = budget * (check["bound_ratio"] or 1)
    if mean.high > allowed:
        sentence = f"{_measured(check, mean)}, which is not clear of {_budget(check)}."
        growth = math.inf  # a lower bound that lies between the two stays there
        if not allowed <= mean.mean <= budget:
            growth = mean.growth_to_clear(allowed if mean.mean < allowed else budget)
        yield Doubt(sentence, count * growth)
    if (check["worst_prompt_kl"] or 0) > PROMPT_FACTOR * allowed:
        yield Doubt(f"{_worst_prompt(check)}, beyond {PROMPT_FACTOR} times {_budget(check)}.")
    for band in bands:
        if band["mean_kl"] > BAND_FACTOR * allowed:
            thin = band["steps"] < LEAST_BAND_STEPS
            needed = count * LEAST_BAND_STEPS / band["steps"] if thin else math.inf
            yield Doubt(f"{_band(band)}, beyond {BAND_FACTOR} times {_budget(check)}.", needed)


def _uncovered(steps: pd.DataFrame) -> Iterator[Doubt]:
    by_prompt = steps.groupby("prompt").covered.mean()
    for share, where, least in (
        (steps.covered.mean(), "", LEAST_COVERED),
        (by_prompt.min(), f" on prompt {by_prompt.idxmin()}", LEAST_COVERED_IN_A_PROMPT),
    ):
        if share < least:
            yield Doubt(
                f"The tokens that both sides scored hold {share:.0%} of the baseline's probability{where}, "
                f"and a bound needs {least:.0%}. Let the server give more logprobs, or use a local baseline."
            )
            return


def _too_little(check: ReleaseCheck, repeats: bool) -> Doubt:
    count, steps = check["prompts"], check["steps"]
    return Doubt(
        f"Mean KL is {check['mean_kl']:.3g} over {counted(steps, 'step')} of "
        f"{counted(count, 'distinct prompt' if repeats else 'prompt')}, but a verdict needs {LEAST_STEPS:,} "
        f"steps and {LEAST_PROMPTS} prompts.",
        max(LEAST_PROMPTS, count * LEAST_STEPS / steps),
    )


def _measured(check: ReleaseCheck, mean: Estimate) -> str:
    return (
        f"Over {counted(check['prompts'], 'prompt')}, mean KL is {'at least ' * bool(check['bound_ratio'])}"
        f"{mean.mean:.3g} (95%: {mean.low:.3g} to {mean.high:.3g})"
    )


def _plain_budget(check: ReleaseCheck) -> str:
    noise = f" plus {check['baseline_noise']:.2g} of the baseline's own noise"
    return f"the budget of {check['max_mean_kl']:g}" + noise * (
        budget_of(check) > 1.01 * check["max_mean_kl"]
    )


def _budget(check: ReleaseCheck) -> str:
    ratio = check["bound_ratio"]
    return _plain_budget(check) + (f" ({budget_of(check) * ratio:.3g} for this lower bound)" if ratio else "")


def _worst_prompt(check: ReleaseCheck) -> str:
    return f"Prompt {check['worst_prompt']} has a mean KL of {check['worst_prompt_kl']:.3g}"


def _band(band: Band) -> str:
    return (
        f"At a depth of {band['first']:,} to {band['last']:,} tokens, mean KL is {band['mean_kl']:.3g} over "
        f"{counted(band['steps'], 'step')}"
    )


def _judge(seen: Evidence, decides: bool) -> Outcome:
    outputs, budget = seen.outputs, seen.gate.release.max_mean_kl
    budget = math.inf if budget is None else budget  # as only with an incumbent
    finite, ratio = outputs.broken_at is None, outputs.bound.ratio if outputs.bound else None
    check = release_check(outputs.scores, outputs.texts.prompts, budget, finite, ratio, seen.allowance)
    return Outcome(
        regression_check(check, seen, _first_of_each(outputs.texts.prompts)) if seen.incumbent else check
    )


CHECK = CheckSpec("release", _judge, Need.SCORES, asked=lambda gate: gate.rule.main == "release")
