"""The noise floor: how far each side lies from fp32 arithmetic on the baseline's checkpoint."""

import pandas as pd

from gates.compare.logits import finite_steps
from gates.compare.measures import finite_or_none
from gates.results.result import Distance, NoiseFloor

# Not the maximum, which grows with the number of steps and would excuse ever larger flips.
MARGIN_QUANTILE = 0.99


def noise_floor(baseline: pd.DataFrame, candidate: pd.DataFrame) -> NoiseFloor:
    """Both are comparisons with the fp32 reference as their first side."""
    return {
        "steps": len(baseline),
        "baseline": _distance(baseline),
        "candidate": _distance(candidate),
        "margin": finite_or_none(finite_steps(baseline).margin_error.quantile(MARGIN_QUANTILE)),
    }


def _distance(comparison: pd.DataFrame) -> Distance:
    steps = finite_steps(comparison)
    return {
        "flips": int((steps.top1_agreement == 0).sum()),
        "top1_agreement": finite_or_none(steps.top1_agreement.mean()),
        "mean_kl": finite_or_none(steps.kl.mean()),
        "relative_l2": finite_or_none(steps.relative_l2.mean()),
        "max_abs_error": finite_or_none(steps.abs_error.max()),
    }
