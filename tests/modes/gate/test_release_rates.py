"""The release gate's two error rates, on real prompts. `benchmarks/release_rates.py` writes their figures."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gates.compare.confidence import estimate_mean
from gates.modes.gate.checks.release import LEAST_PROMPTS, release_check

REAL = pd.read_csv(Path(__file__).with_name("real_kl.csv"), index_col=["model", "candidate"]).sort_index()
MOST_SKEWED = [("smol360M", "fp8_kv"), ("smol1.7B", "block_fp8")]


def draws(name, prompts, count):
    """Each draw's KL by prompt, in true means, and its steps."""
    steps, kl = REAL.loc[name, ["steps", "mean_kl"]].to_numpy().T
    kl = kl / np.average(kl, weights=steps)
    drawn = np.random.default_rng(0).integers(len(kl), size=(count, prompts))
    return [(kl[each], steps[each].astype(int)) for each in drawn]


@pytest.mark.slow
@pytest.mark.parametrize("prompts", [LEAST_PROMPTS, 64])
@pytest.mark.parametrize("name", MOST_SKEWED)
def test_a_candidate_at_the_budget_is_seldom_promoted(name, prompts):
    """The check's other conditions can only lower this rate."""
    ends = np.array([estimate_mean(kl * steps, steps).high for kl, steps in draws(name, prompts, 1000)])
    assert np.mean(ends <= 1) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", MOST_SKEWED)
def test_a_candidate_at_half_the_budget_is_nearly_always_promoted(name):
    passed = []
    for kl, steps in draws(name, 64, 100):
        prompt, step = np.repeat(range(64), steps), np.concatenate([np.arange(each) for each in steps])
        frame = pd.DataFrame({"prompt": prompt, "step": step, "kl": kl[prompt], "finite": True})
        frame = frame.assign(baseline_token=0, candidate_token=0)
        passed.append(release_check(frame, [[index] * 40 for index in range(64)], budget=2)["passed"])
    assert np.mean(passed) >= 0.9
