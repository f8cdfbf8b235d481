"""How far inside the gate's limits a trial must stay, to pass on other prompts too."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from gates.results.result import Metric

_INTERVAL_WIDTH = 2 * 1.96  # in standard errors


def narrow_metrics(
    metrics: Sequence[Metric], comparison: pd.DataFrame, margin: float, held_out: int
) -> list[str]:
    """Names the passed metrics that are too near their limit. Both sets of prompts are samples."""
    errors = margin * math.sqrt(1 + comparison.prompt.nunique() / held_out)
    problems = []
    for metric in metrics:
        value, limit, interval = metric["value"], metric["limit"], metric["interval"]
        assert value is not None
        assert limit is not None
        if interval:
            error = (interval[1] - interval[0]) / _INTERVAL_WIDTH
        else:  # the largest of many maxima scatters about as widely as each of them
            error = comparison.groupby("prompt").abs_error.max().std()
        if abs(limit - value) < errors * error:
            problems.append(f"{metric['label']} {value:.4g} is within {errors * error:.2g} of {limit:g}")
    return problems


def narrow_steps(comparison: pd.DataFrame, leads: np.ndarray, margin: float) -> list[str]:
    """Equal tokens can be luck. So they must also survive errors 1 + `margin` times as large, either way.

    `leads` holds the baseline's best logit less its second best, for each row of `comparison`.
    """
    count = int(((1 + margin) * comparison.margin_error.to_numpy() > leads).sum())
    return [f"{count:,} of {len(leads):,} tokens come near a flip"] if count else []
