"""The release check with an incumbent: the candidate is no further from the baseline than it is."""

import math
from collections.abc import Iterator

import pandas as pd

from gates.common.text import counted
from gates.compare.confidence import estimate_difference
from gates.compare.logits import FIRST_BAND, finite_steps, kl_by_depth
from gates.engines.protocols import Tokens
from gates.modes.gate.observations import Evidence
from gates.results.quality import Band
from gates.results.release import (
    BAND_FACTOR,
    INCUMBENT_FACTOR,
    PROMPT_FACTOR,
    Doubt,
    Regression,
    ReleaseCheck,
    diluted_kl,
    inconclusive,
)

_SAYS = {
    "better": "better than",
    "no_worse": "no worse than",
    "worse": "worse than",
    "inconclusive": "not shown to be no worse than",
}


def paired_means(
    own: pd.DataFrame, theirs: pd.DataFrame, share: float, least: float, noise: float = 0.0
) -> tuple[Regression, float]:
    """Compares mean KLs. Also how many times the prompts would settle it, if the means stayed as they are.

    The candidate's may be larger by `noise`, and by `share` of the incumbent's or by `least` if that is more.
    """
    by_prompt = own.groupby("prompt").kl
    sums, steps = by_prompt.sum(), by_prompt.count()
    # Servers answer at lengths of their own, so each prompt weighs as much as it does for the candidate.
    other = theirs.groupby("prompt").kl.mean().reindex(sums.index) * steps
    mean = float(other.sum() / steps.sum())
    factor, slack = (1 + share, noise) if share * mean >= least else (1.0, least + noise)
    difference = estimate_difference(sums.to_numpy(), other.to_numpy(), steps.to_numpy())
    excess = estimate_difference(sums.to_numpy(), factor * other.to_numpy(), steps.to_numpy())
    # What the sides share cancels, so rarer prompts carry the rest. Without this room, a candidate with one
    # such prompt in 64 is promoted at its limit in 8% of samples.
    excess = excess._replace(high=excess.high + excess.error)
    found: Regression = {
        "outcome": "worse" if excess.low > slack else "inconclusive",
        "mean_kl": mean,
        "candidate_mean_kl": float(sums.sum() / steps.sum()),
        "difference": [difference.low, difference.high],
        "limit": factor * mean + slack,
        "top_k": None,
    }
    if excess.high <= slack:
        found["outcome"] = "better" if difference.high < 0 else "no_worse"
    return found, excess.growth_to_clear(slack)


def regression_check(absolute: ReleaseCheck, seen: Evidence, distinct: list[int]) -> ReleaseCheck:
    """`absolute` holds the candidate's own figures, and its verdict under the user's budget, if any."""
    incumbent, prompts = seen.incumbent, seen.outputs.texts.prompts
    assert incumbent is not None
    check: ReleaseCheck = absolute | {"max_mean_kl": seen.budget, "baseline_noise": 0.0}
    if absolute["interval"] is None:  # too little evidence, or none that is finite
        return check
    own, theirs = finite_steps(incumbent.candidate_steps), incumbent.steps
    found, growth = paired_means(
        own[own.prompt.isin(distinct)], theirs, seen.gate.release.max_regression, *seen.regression_slack
    )
    found["top_k"] = incumbent.bound.k if incumbent.bound else None
    low, high = found["difference"]
    summary = (
        f"Over {counted(check['prompts'], 'prompt')}, the candidate is {_SAYS[found['outcome']]} the "
        f"incumbent: mean KL {found['candidate_mean_kl']:.3g} against {found['mean_kl']:.3g} (difference at "
        f"95%: {low:+.3g} to {high:+.3g}), with a limit of {found['limit']:.3g}."
    )
    check["incumbent"] = found
    faults = (
        [summary] if found["outcome"] == "worse" else list(local_faults(own, theirs, prompts, found["limit"]))
    )
    if faults:
        return check | {
            "passed": False,
            "inconclusive": False,
            "prompts_needed": None,
            "summary": " ".join(faults),
        }
    if not absolute["passed"]:
        return check
    if found["outcome"] != "inconclusive":
        return check | {"summary": summary}
    return inconclusive(check | {"passed": False}, [Doubt(summary, check["prompts"] * growth)])


def local_faults(own: pd.DataFrame, theirs: pd.DataFrame, prompts: Tokens, limit: float) -> Iterator[str]:
    """The worst prompt and the worst depth, of those that are beyond both their limit and the incumbent."""
    by_prompt = [steps.groupby("prompt").kl.mean().rename("On prompt {}".format) for steps in (own, theirs)]
    by_depth = [
        pd.Series({_depth(band): diluted_kl(band) for band in kl_by_depth(steps, prompts)})
        for steps in (own, theirs)
    ]
    for (ours, other), factor in ((by_prompt, PROMPT_FACTOR), (by_depth, BAND_FACTOR)):
        other = other.reindex(ours.index, fill_value=0.0)
        beyond = ours[ours > (INCUMBENT_FACTOR * other).clip(lower=factor * limit)]
        if len(beyond):
            where = beyond.idxmax()
            yield f"{where}, mean KL is {ours[where]:.3g}, against the incumbent's {other[where]:.3g}."


def _depth(band: Band) -> str:
    """By the band's bound, since two servers' answers need not reach the same depths within it."""
    return f"At a depth of up to {max(FIRST_BAND, 2 ** math.ceil(math.log2(band['last']))):,} tokens"
