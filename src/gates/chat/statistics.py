"""The statistical tests of the chat check. Each gives a score that a healthy server seldom reaches.

A score is the logarithm of an e-value, or minus that of a p-value, so a healthy server reaches s with a
probability of at most exp(-s). The e-values are products over steps, and stay valid though each step depends
on the earlier ones and an answer may end at any step.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FALSE_ALARMS = 1e-3
"""The most that all tests of one run may raise together."""
MAX_TESTS = 25
LIMIT = math.log(MAX_TESTS / FALSE_ALARMS)
"""The score at which one test raises an alarm."""

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]

_TILTS = 0.05 * 2.0 ** np.arange(8)
_BETS = 0.5 ** np.arange(1, 12)
_STRATUM = 0.5
"""The width of a stratum, in log odds."""


class Test(NamedTuple):
    estimate: float
    samples: int
    score: float

    @property
    def alarm(self) -> bool:
        return self.score > LIMIT


def tilt_test(logits: Floats, feature: Floats, chosen: NDArray[np.intp], tolerance: float) -> Test:
    """Tests whether each row's `chosen` column was drawn from the softmax of its `logits`.

    The alternative is `logits + tilt * feature`, and a tilt within ±`tolerance` counts as healthy. The
    estimate is the likeliest tilt. A column with a logit of minus infinity does not exist.
    """
    if not len(chosen):
        return Test(0.0, 0, 0.0)
    rows = np.arange(len(chosen))

    def likelihood(tilt: float) -> float:
        tilted = logits + tilt * feature
        tilted -= tilted.max(1, keepdims=True)
        return float((tilted[rows, chosen] - np.log(np.exp(tilted).sum(1))).sum())

    edges = {sign: likelihood(sign * tolerance) for sign in (-1, 1)}
    ratios = [likelihood(sign * (tolerance + tilt)) - edges[sign] for sign in edges for tilt in _TILTS]
    low, high = -_TILTS[-1], _TILTS[-1]
    while high - low > 1e-3:  # the likelihood is concave
        middle = (low + high) / 2
        low, high = (middle, high) if likelihood(middle + 1e-4) > likelihood(middle) else (low, middle)
    return Test(float(low + high) / 2, len(chosen), _log_mean_exp(np.array(ratios)))


def odds_test(events: Bools, expected: Floats, tolerance: float) -> Test:
    """Tests whether each event had its `expected` probability. The estimate is the ratio of the odds."""
    logits = np.stack([np.zeros(len(events)), _log_odds(expected)], axis=1)
    test = tilt_test(logits, np.array([0.0, 1.0]), events.astype(np.intp), tolerance)
    return test._replace(estimate=math.exp(test.estimate))


def mean_test(values: Floats | Bools, most: float) -> Test:
    """Tests whether `values`, each from 0 to 1, have a mean of at most `most`. The estimate is their mean."""
    if not len(values):
        return Test(0.0, 0, 0.0)
    gains = np.log1p(_BETS[:, None] * (values / most - 1)).sum(1)
    return Test(float(values.mean()), len(values), _log_mean_exp(gains))


def two_sample_test(
    events: tuple[Bools, Bools], covariates: tuple[Floats, Floats], tolerance: float, slack: float
) -> Test:
    """Tests whether an event is as frequent in two samples, among steps with a like covariate.

    This is the Cochran-Mantel-Haenszel test, with strata of the covariate's log odds. A log odds ratio within
    ±`tolerance` counts as healthy, and so do further events in a share `slack` of one sample's steps. The
    estimate is the first sample's count of events over its expected count.
    """
    strata = np.floor(_log_odds(np.concatenate(covariates)) / _STRATUM)
    _, stratum = np.unique(strata, return_inverse=True)
    size = np.bincount(stratum)
    share = np.bincount(stratum[: len(events[0])], minlength=len(size)) / size
    rate = np.bincount(stratum, np.concatenate(events)) / size
    expected = float((size * share * rate).sum())
    variance = float((size**2 / np.maximum(size - 1, 1) * share * (1 - share) * rate * (1 - rate)).sum())
    seen, samples = int(events[0].sum()), len(events[0])
    # The half corrects for continuity.
    excess = abs(seen - expected) - 0.5 - tolerance * variance - slack * samples / 2
    p_value = math.erfc(excess / math.sqrt(2 * variance)) if excess > 0 and variance > 0 else 1.0
    return Test(seen / expected if expected else 1.0, samples, abs(math.log(max(p_value, 1e-300))))


def sign_test(worse: int, better: int) -> Test:
    """Tests whether a pair that disagrees is worse no more often than better. The estimate is that share."""
    pairs = worse + better
    tail = sum(math.comb(pairs, count) for count in range(worse, pairs + 1))
    return Test(worse / pairs if pairs else 0.0, pairs, pairs * math.log(2) - math.log(tail))


def _log_odds(probabilities: Floats) -> Floats:
    clipped = probabilities.clip(1e-5, 1 - 1e-5)  # what fp32 logprobs leave of a sum's distance from 1
    return np.log(clipped / (1 - clipped))


def _log_mean_exp(values: Floats) -> float:
    """The mean of several e-values is one too."""
    return float(np.logaddexp.reduce(values) - math.log(len(values)))
