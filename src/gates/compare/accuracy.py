"""The 95% interval of a drop in accuracy between two sides that answered the same prompts.

It is Tango's score interval (Statistics in Medicine, 1998). Unlike a Wald interval or a bootstrap, it keeps
its width where the sides disagree on few prompts, or on none.
"""

import math
from bisect import bisect_left
from statistics import NormalDist
from typing import NamedTuple

_Z = NormalDist().inv_cdf(0.975)
_STEPS = 10**9
"""An end of the interval is found to one part in this many."""


class Paired(NamedTuple):
    prompts: int
    lost: int
    """The prompts that only the baseline gets right."""
    gained: int
    """Those that only the candidate gets right."""

    @property
    def drop(self) -> float:
        return (self.lost - self.gained) / self.prompts

    def interval(self) -> tuple[float, float]:
        return self._drop_scoring(_Z), self._drop_scoring(-_Z)

    def is_within(self, limit: float) -> bool:
        """Whether the whole interval lies below `limit`."""
        return self._score(limit) < -_Z

    def is_beyond(self, limit: float) -> bool:
        return self._score(limit) > _Z

    def prompts_needed(self, limit: float) -> int | None:
        """How many prompts, lost and gained at the same rates, would take the interval off `limit`."""
        if math.isclose(self.drop, limit):
            return None
        return max(math.ceil(self.prompts * (_Z / self._score(limit)) ** 2), self.prompts + 1)

    def _score(self, drop: float) -> float:
        """The standard errors by which the measured drop is above `drop`, if that were the true one."""
        count, lost, gained = self
        # Under that drop, the likeliest share of gained prompts is the larger root of a quadratic.
        linear = drop * (2 * count - lost + gained) - lost - gained
        root = math.sqrt(max(0.0, linear**2 + 8 * count * gained * drop * (1 - drop)))
        variance = (root - linear) / 2 + count * drop * (1 - drop)
        return (lost - gained - count * drop) / math.sqrt(max(variance, 1e-12))

    def _drop_scoring(self, score: float) -> float:
        """The drop that has this score. The score falls as the drop rises."""
        step = bisect_left(range(2 * _STEPS), -score, key=lambda step: -self._score(step / _STEPS - 1))
        return step / _STEPS - 1
