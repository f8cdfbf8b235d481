"""What keeps a search from fitting its own prompts: some are held out, and a trial must pass by a margin."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from gates.common.errors import InputError
from gates.compare.logits import finite_steps
from gates.modes.gate.checks.quality import estimate_metric
from gates.results.quality import Metric
from gates.results.release import BAND_FACTOR, PROMPT_FACTOR, ReleaseCheck


def narrow_metrics(
    metrics: Sequence[Metric], comparison: pd.DataFrame, margin: float, held_out: int
) -> list[str]:
    """Names the passed metrics that are too near their limit. Both sets of prompts are samples."""
    steps, sizes = finite_steps(comparison), comparison.prompt.nunique() / held_out
    problems = []
    for metric in metrics:
        value, limit = metric["value"], metric["limit"]
        if limit is None:
            continue
        assert value is not None
        if estimate := estimate_metric(steps, metric["name"], metric["bound"]):
            room = _room(estimate.error, estimate.high - estimate.mean, margin, sizes)
        else:  # the largest of many maxima scatters about as widely as each of them
            room = _room(comparison.groupby("prompt").abs_error.max().std(), 0, margin, sizes)
        if abs(limit - value) < room:
            problems.append(f"{metric['label']} {value:.4g} is within {room:.2g} of {limit:g}")
    return problems


def _room(error: float, arm: float, margin: float, sizes: float) -> float:
    """How far above this mean the held-out prompts' interval may end. `arm` is how far its own does.

    `sizes` is the number of search prompts over that of the held-out ones.
    """
    return margin * error * math.sqrt(1 + sizes) + arm * math.sqrt(sizes)


def narrow_release(check: ReleaseCheck, margin: float, held_out: int) -> list[str]:
    """Names what might not pass on the held-out prompts, where the mean differs and has its own interval."""
    mean, interval, error, band = (
        check["mean_kl"],
        check["interval"],
        check["standard_error"],
        check["worst_band"],
    )
    if not (mean and interval and error and band):
        return []
    sizes = check["prompts"] / held_out
    upper_end = mean + _room(error, interval[1] - mean, margin, sizes)
    figures = {
        "mean KL": (mean, 1),
        "the worst prompt's KL": (check["worst_prompt_kl"] or 0, PROMPT_FACTOR),
        "the worst depth's KL": (band["mean_kl"], BAND_FACTOR),
    }
    return [
        f"{label} {value:.3g} may reach {reach:.3g} on other prompts, beyond {limit:g}"
        for label, (value, factor) in figures.items()
        if (reach := value * upper_end / mean) > (limit := factor * check["max_mean_kl"])
    ]


def narrow_steps(comparison: pd.DataFrame, leads: np.ndarray, margin: float) -> list[str]:
    """Equal tokens can be luck. So they must also survive errors 1 + `margin` times as large, either way.

    `leads` holds the baseline's best logit less its second best, for each row of `comparison`.
    """
    count = int(((1 + margin) * comparison.margin_error.to_numpy() > leads).sum())
    return [f"{count:,} of {len(leads):,} tokens come near a flip"] if count else []


# Fewer give no sampling error to set a margin by.
LEAST_SEARCHED = 2


class Split(NamedTuple):
    """Indices into the prompts."""

    searched: list[int]
    held_out: list[int]


def split_prompts(texts: Sequence[str], share: float) -> Split:
    """Held-out prompts are evenly spaced. Of those that differ only in case or spaces, the first is kept."""
    distinct: dict[str, int] = {}
    for index, text in enumerate(texts):
        distinct.setdefault("".join(text.casefold().split()), index)
    split = Split([], [])
    for place, index in enumerate(distinct.values()):
        held_out = math.floor((place + 1) * share) > math.floor(place * share)
        (split.held_out if held_out else split.searched).append(index)
    if len(split.searched) < LEAST_SEARCHED or not split.held_out:
        raise InputError(
            f"A search needs {LEAST_SEARCHED} distinct prompts to search on and 1 to confirm on, but "
            f"search.held_out={share:g} leaves {len(split.searched)} and {len(split.held_out)}. "
            "Give more prompts, as with prompts=large."
        )
    return split
