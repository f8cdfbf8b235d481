"""Finds a few wrong rows of a weight matrix, by the columns of its product.

A norm over all columns would lose them in the noise.
"""

import torch
from torch import Tensor

from gates.modes.trace.patterns import EXPLAINS, Finding

# SmolLM2-135M in Q4_K_M has single columns that stray as far, so most of a run of neighbours must.
_STRAY, _RUN = 6, 32
_LEAST_FACTOR = 0.25
# Rounding is unbiased, so a factor that most columns share is a fault even within the noise.
_LEAST_COMMON_FACTOR = 0.03
_LEAST_ROWS_TO_STRAY, _LEAST_ROWS_TO_FIT = 8, 16


class Columns:
    """Sums over the rows of one product, for each column. Every row counts alike, whatever its size."""

    def __init__(self, width: int) -> None:
        self._rows = 0
        self._sums = torch.zeros(5, width, dtype=torch.float64)

    def add(self, reference: Tensor, candidate: Tensor) -> None:
        sizes = reference.double().norm(dim=1, keepdim=True).clamp(min=1e-30)
        values, gaps = reference / sizes, (candidate - reference) / sizes
        self._rows += len(values)
        self._sums += torch.stack([each.sum(0) for each in (values, gaps, values**2, values * gaps, gaps**2)])

    def fault(self, allowed: float) -> Finding | None:
        """`allowed` is the relative L2 that the formats explain."""
        return self._scaled(allowed) or self._stray(allowed)

    def _scaled(self, allowed: float) -> Finding | None:
        values, gaps, squares, products, errors = self._sums
        # Around their means, since any error of a constant column looks like a factor.
        spread, shared = squares - values**2 / self._rows, products - values * gaps / self._rows
        slopes = (shared / spread).nan_to_num(0, 0, 0)
        explained = (slopes * shared / (errors - gaps**2 / self._rows)).nan_to_num(0, 0, 0)
        common, scatter = float(slopes.median()), float((slopes - slopes.median()).abs().median())
        if self._rows >= _LEAST_ROWS_TO_FIT and abs(common) > max(
            _LEAST_COMMON_FACTOR, allowed / 4, 2 * scatter
        ):
            return Finding(
                "scale", f"most columns are scaled by {1 + common:.3g}: a scaling error in this op"
            )
        large = slopes.abs() > _LEAST_FACTOR
        wrong = large & (explained >= EXPLAINS)
        # Where the prompt has only a few distinct rows, a line fits the healthy columns too.
        if self._rows < _LEAST_ROWS_TO_FIT or not wrong.any() or explained[~large].median() > EXPLAINS / 2:
            return None
        return Finding(
            "weight_scales",
            f"{_named(wrong)} scaled by {1 + slopes[wrong].median():.2g}, the same for every token: the "
            "scales of those rows of the weight are wrong",
        )

    def _stray(self, allowed: float) -> Finding | None:
        sizes, errors = self._sums[2].sqrt(), self._sums[4].sqrt()
        errors = errors / sizes.clamp(min=max(float(sizes.median()), 1e-30))
        wrong = errors > max(_STRAY * float(errors.median()), allowed)
        runs = wrong.unfold(0, min(_RUN, len(wrong)), 1).sum(1)
        if self._rows < _LEAST_ROWS_TO_STRAY or runs.max() <= _RUN / 2:
            return None
        return Finding(
            "weight_scales",
            f"{_named(wrong)} off by {errors[wrong].median():.2g}, and the others by {errors.median():.2g}: "
            "a tile's scale in those rows of the weight is wrong, or the rows themselves",
        )


def _named(wrong: Tensor) -> str:
    first, *others = wrong.nonzero().flatten().tolist()
    if not others:
        return f"column {first} of {len(wrong)} is"
    return f"{1 + len(others)} of the columns {first} to {others[-1]} are"
