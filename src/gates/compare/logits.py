"""Teacher forcing: several runners score the same tokens, and every step's logits are compared."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gates.compare.measures import measure
from gates.engines.generation import PromptStep
from gates.engines.protocols import Advance, Scorer, Step, Tokens

RESAMPLES = 2000
_AT_ONCE = 100
COLUMNS = (
    dict.fromkeys(("baseline_token", "candidate_token"), int)
    | dict.fromkeys(("finite", "identical", "top_k_equal"), bool)
    | dict.fromkeys(("kl", "top10_overlap", "relative_l2", "abs_error", "probability_change"), float)
    | dict.fromkeys(("margin", "candidate_margin", "margin_error", "top_k_error"), float)
)


class Table:
    """The figures of compared steps. They stay on the device until the end, so the host never waits."""

    def __init__(self, top_k: int) -> None:
        self._top_k = top_k
        self._places: list[PromptStep] = []
        self._figures = torch.empty(0, len(COLUMNS), dtype=torch.float64)

    def add(self, places: Sequence[PromptStep], baseline: Step, candidate: Step) -> None:
        measured = measure(baseline, candidate, self._top_k)
        rows = torch.stack([measured[name].double() for name in COLUMNS], dim=1)
        start = len(self._places)
        self._places += places
        if (end := len(self._places)) > len(self._figures):
            self._figures = torch.cat((self._figures[:start].to(rows), rows.new_empty(end, len(COLUMNS))))
        self._figures[start:end] = rows

    def frame(self) -> pd.DataFrame:
        return comparison_frame(self._figures[: len(self._places)], self._places, list(COLUMNS))


def compare_pairs(
    pairs: Sequence[tuple[Scorer, Scorer]],
    prompts: Tokens,
    sequences: Tokens,
    batch_size: int,
    top_k: int = 1,
    on_progress: Advance | None = None,
) -> list[pd.DataFrame]:
    """For each pair, a row for each token of `sequences`: its `prompt`, its `step` and what `measure` gives.

    Each scorer runs once, and no step's logits outlive it.
    """
    streams = {scorer: scorer.score(prompts, sequences, batch_size) for pair in pairs for scorer in pair}
    tables = [Table(top_k) for _ in pairs]
    for scored in zip(*streams.values(), strict=True):
        outputs = {scorer: each.output for scorer, each in zip(streams, scored, strict=True)}
        step, live, _ = scored[0]
        for table, (first, second) in zip(tables, pairs, strict=True):
            table.add([(prompt, step) for prompt in live], outputs[first], outputs[second])
        if on_progress:
            on_progress(len(live))
    return [table.frame() for table in tables]


def comparison_frame(table: Tensor, index: list[PromptStep], names: list[str]) -> pd.DataFrame:
    frame = pd.DataFrame(table.cpu().numpy(), columns=names).astype(COLUMNS)
    frame = pd.concat([pd.DataFrame(index, columns=["prompt", "step"], dtype=int), frame], axis=1)
    return frame.sort_values(["prompt", "step"], ignore_index=True)


def finite_steps(comparison: pd.DataFrame) -> pd.DataFrame:
    steps = comparison[comparison.finite]
    return steps.assign(top1_agreement=(steps.baseline_token == steps.candidate_token).astype(float))


def interval(steps: pd.DataFrame, column: str) -> list[float] | None:
    """A 95% interval of the mean over steps. Whole prompts are resampled, as their steps are correlated."""
    by_prompt = steps.groupby("prompt")[column]
    sums, counts = by_prompt.sum().to_numpy(), by_prompt.count().to_numpy()
    if len(sums) < 2:
        return None
    random = np.random.default_rng(0)
    draws = (random.integers(len(sums), size=(_AT_ONCE, len(sums))) for _ in range(RESAMPLES // _AT_ONCE))
    means = np.concatenate([sums[draw].sum(1) / counts[draw].sum(1) for draw in draws])
    return [float(bound) for bound in np.quantile(means, [0.025, 0.975])]
