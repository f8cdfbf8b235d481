"""Teacher forcing: several runners score the same tokens, and every step's logits are compared."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gates.compare.measures import finite_or_none, measure
from gates.engines.generation import PromptStep, Watch, generate_in
from gates.engines.protocols import Advance, Generated, Scorer, Session, Step, Tap, Tokens
from gates.results.quality import Band, Distance, NoiseFloor
from gates.sides.workload import Workload

FIRST_BAND = 128
# Not the maximum, which grows with the number of steps and would excuse ever larger flips.
MARGIN_QUANTILE = 0.99
COLUMNS = (
    dict.fromkeys(("baseline_token", "candidate_token"), int)
    | dict.fromkeys(("finite", "identical", "top_k_equal"), bool)
    | dict.fromkeys(("kl", "top10_overlap", "relative_l2", "abs_error", "probability_change"), float)
    | dict.fromkeys(("margin", "candidate_margin", "margin_error", "top_k_error"), float)
    | dict.fromkeys(("reverse_kl", "baseline_end", "candidate_end"), float)
)


class Table:
    """The figures of compared steps. They stay on the device until the end, so the host never waits."""

    def __init__(self, top_k: int, ends: Collection[int]) -> None:
        self._top_k, self._ends = top_k, ends
        self._places: list[PromptStep] = []
        self._figures = torch.empty(0, len(COLUMNS), dtype=torch.float64)

    def add(self, places: Sequence[PromptStep], baseline: Step, candidate: Step) -> None:
        measured = measure(baseline, candidate, self._top_k, self._ends)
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
    ends: Collection[int] = (),
) -> list[pd.DataFrame]:
    """For each pair, a row for each token of `sequences`: its `prompt`, its `step` and what `measure` gives.

    Each scorer runs once, and no step's logits outlive it.
    """
    streams = {scorer: scorer.score(prompts, sequences, batch_size) for pair in pairs for scorer in pair}
    tables = [Table(top_k, ends) for _ in pairs]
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


def depths(steps: pd.DataFrame, prompts: Tokens) -> pd.Series:
    """The number of tokens that each step has before it, its prompt's included."""
    return steps.step + np.array([len(prompt) for prompt in prompts])[steps.prompt]


def kl_by_depth(steps: pd.DataFrame, prompts: Tokens) -> list[Band]:
    """Mean KL in bands of depth, each ending at twice the depth of the one before."""
    if steps.empty:
        return []
    depth = depths(steps, prompts)
    doublings = np.ceil(np.log2(np.maximum(depth / FIRST_BAND, 1)))
    return [
        {
            "first": int(rows.depth.min()),
            "last": int(rows.depth.max()),
            "prompts": rows.prompt.nunique(),
            "steps": len(rows),
            "mean_kl": float(rows.kl.mean()),
        }
        for _, rows in steps.assign(depth=depth).groupby(doublings)
    ]


def noise_floor(baseline: pd.DataFrame, candidate: pd.DataFrame) -> NoiseFloor:
    """How far each side lies from fp32. Both are comparisons with that reference as their first side."""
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


class _Pair(Session):
    """Two sessions as one: each call goes to the candidate's, and then to the baseline's, which answers."""

    followed: Step
    """The candidate's last step. A copy, since two engines that wrote into one buffer would always agree."""

    def __init__(self, baseline: Session, candidate: Session) -> None:
        self.graph_replays: Counter[int] = baseline.graph_replays
        self._baseline, self._candidate = baseline, candidate

    def prefill(self, slot: int, tokens: Sequence[int], room: int, tap: Tap | None = None) -> Step:
        return self.prefill_many([slot], [tokens], room)

    def prefill_many(self, slots: Sequence[int], prompts: Tokens, room: int, replay: bool = False) -> Step:
        self.followed = self._candidate.prefill_many(slots, prompts, room).copy()
        return self._baseline.prefill_many(slots, prompts, room)

    def decode(self, slots: Sequence[int], tokens: Tensor, tap: Tap | None = None) -> Step:
        # The baseline may have chosen a row of padding that the candidate lacks.
        fed = tokens.where(tokens < self.followed.logits.shape[1], 0).to(self.followed.tokens.device)
        self.followed = self._candidate.decode(slots, fed).copy()
        return self._baseline.decode(slots, tokens)


def generate_and_compare(
    sessions: Sequence[Session],
    device: torch.device,
    workload: Workload,
    top_k: int,
    on_progress: Advance,
    watches: Sequence[Watch],
) -> tuple[list[Generated], pd.DataFrame]:
    """The baseline's sequences, and what `compare_pairs` gives for them if both engines are invariant.

    `sessions` were opened with the workload's `slot_lengths`, the baseline's on `device`.
    """
    pair, table = _Pair(*sessions), Table(top_k, workload.end_tokens)

    def compare(places: Sequence[PromptStep], step: Step, _: Session) -> None:
        table.add(places, step, pair.followed)
        for watch, own, session in zip(watches, (step, pair.followed), sessions, strict=True):
            watch(places, own, session)

    prompts, settings, ends = workload.prompts, workload.settings, workload.end_tokens
    baseline = generate_in(pair, device, prompts, settings, ends, on_progress, compare)
    steps, lengths = table.frame(), pd.Series([len(each.tokens) for each in baseline])
    return baseline, steps[steps.step < steps.prompt.map(lengths)].reset_index(drop=True)


def own_tokens(baseline: Sequence[Generated], comparison: pd.DataFrame) -> list[list[int]]:
    """For each prompt, the candidate's choices up to the first that is not the baseline's, that included."""
    flips = comparison[comparison.candidate_token != comparison.baseline_token].drop_duplicates("prompt")
    tokens = [list(each.tokens) for each in baseline]
    for prompt, step, token in flips[["prompt", "step", "candidate_token"]].to_numpy().tolist():
        tokens[prompt][step:] = [token]
    return tokens
