"""The 95% interval of a mean over steps. Whole prompts are resampled, as their steps are correlated."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

RESAMPLES = 2000
# Where one prompt carries the whole mean, resamples without it have no spread, and lie at any distance. That
# mean is a count of one, whose Poisson interval ends 4.6 standard errors above it.
MOST_ERRORS = 5
# No resampling shows a kind of prompt that the sample lacks. So the upper end makes room for one prompt of
# this many times the mean. Without it, up to 8% of samples of 20 real prompts end below the true mean.
UNSEEN_PROMPT = 3
_MOST_DRAWS = 2**20


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float
    """With `low`, a 95% interval."""
    error: float
    """The standard error."""
    unseen: float
    """The part of `high` that is room for a prompt which the sample lacks."""

    def growth_to_clear(self, limit: float) -> float:
        """How many times the prompts would take the interval off `limit`, if the mean stayed as it is."""
        gap = limit - self.mean
        if gap <= 0:
            return ((self.mean - self.low) / gap) ** 2 if gap else math.inf
        # The arm narrows with the root of the count, and `unseen` with the count.
        arm = self.high - self.mean - self.unseen
        return ((arm + math.sqrt(arm**2 + 4 * self.unseen * gap)) / (2 * gap)) ** 2


def estimate_over_prompts(values: pd.Series, prompts: pd.Series) -> Estimate:
    """The mean of a figure that is 0 or more at each step. There must be a step."""
    by_prompt = values.groupby(prompts)
    if by_prompt.ngroups > 1:
        return estimate_mean(by_prompt.sum().to_numpy(), by_prompt.count().to_numpy())
    mean = float(values.mean())  # one prompt carries it all, so its standard error is as large as itself
    unseen = (UNSEEN_PROMPT - 1) * mean
    return Estimate(mean, 0.0, (1 + MOST_ERRORS) * mean + unseen, mean, unseen)


def estimate_mean(sums: np.ndarray, steps: np.ndarray) -> Estimate:
    """The mean over steps, from each prompt's sum and its count of steps."""
    estimate = estimate_difference(sums, np.zeros_like(sums), steps)
    return estimate._replace(low=max(0.0, estimate.low))


def estimate_difference(own: np.ndarray, other: np.ndarray, steps: np.ndarray) -> Estimate:
    """The mean of `own` less that of `other`, from each prompt's two sums over the same count of steps.

    A few prompts carry much of the KL. A sample that lacks them has both a low mean and a small spread, so
    percentiles of resampled means end too low. This resamples the mean's distance in standard errors
    (the bootstrap-t), which allows for that.
    """
    sums = own - other
    mean, error = map(float, _mean_and_error(sums, steps))
    random, count = np.random.default_rng(0), len(sums)
    at_once, distances = max(1, _MOST_DRAWS // count), []
    for done in range(0, RESAMPLES, at_once):
        draws = random.integers(count, size=(min(at_once, RESAMPLES - done), count))
        means, errors = _mean_and_error(sums[draws], steps[draws])
        distances.append((mean - means) / np.maximum(errors, 1e-100))
    below, above = np.quantile(np.concatenate(distances), [0.025, 0.975]).clip(-MOST_ERRORS, MOST_ERRORS)
    unseen = (UNSEEN_PROMPT - 1) * float(own.sum() / steps.sum()) / count
    low, high = float(mean + below * error), float(mean + above * error + unseen)
    return Estimate(mean, low, high, error, unseen)


def _mean_and_error(sums: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    total = steps.sum(-1)
    mean = sums.sum(-1) / total
    return mean, np.linalg.norm(sums - mean[..., None] * steps, axis=-1) / total
