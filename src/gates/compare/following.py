"""Generation and teacher forcing in one pass: the candidate is fed each token as the baseline chooses it."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd
from torch import Tensor

from gates.compare.logits import Table
from gates.engines.engine import Engine
from gates.engines.generation import PromptStep, Watch, generate_in
from gates.engines.protocols import Advance, Generated, Session, Step, Tap, Tokens
from gates.sides.workload import Workload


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
    engines: Sequence[Engine],
    workload: Workload,
    top_k: int,
    on_progress: Advance,
    watches: Sequence[Watch],
) -> tuple[list[Generated], pd.DataFrame]:
    """The baseline's sequences, and what `compare_pairs` gives for them if both engines are invariant."""
    sessions = [engine.open(workload.slot_lengths) for engine in engines]
    pair, table = _Pair(*sessions), Table(top_k)

    def compare(places: Sequence[PromptStep], step: Step, _: Session) -> None:
        table.add(places, step, pair.followed)
        for watch, own, session in zip(watches, (step, pair.followed), sessions, strict=True):
            watch(places, own, session)

    prompts, settings, ends = workload.prompts, workload.settings, workload.end_tokens
    baseline = generate_in(pair, engines[0].device, prompts, settings, ends, on_progress, compare)
    steps, lengths = table.frame(), pd.Series([len(each.tokens) for each in baseline])
    return baseline, steps[steps.step < steps.prompt.map(lengths)].reset_index(drop=True)


def own_tokens(baseline: Sequence[Generated], comparison: pd.DataFrame) -> list[list[int]]:
    """For each prompt, the candidate's choices up to the first that is not the baseline's, that included."""
    flips = comparison[comparison.candidate_token != comparison.baseline_token].drop_duplicates("prompt")
    tokens = [list(each.tokens) for each in baseline]
    for prompt, step, token in flips[["prompt", "step", "candidate_token"]].to_numpy().tolist():
        tokens[prompt][step:] = [token]
    return tokens
