"""Where two generations part, and by what margin."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import pandas as pd
from torch import Tensor

from gates.compare.logits import finite_steps
from gates.engines.generation import PromptStep
from gates.engines.protocols import Advance, Generated, Scorer, Session, Step, Tokens
from gates.prompts import Prompt
from gates.results.check import FlipKind
from gates.results.result import Divergence, PromptResult

CONTEXT_TOKENS = 16
KEPT_LOGITS = 8
Scores = Callable[[int, int], Mapping[Any, float]]
"""(prompt, step) -> some tokens' logits or logprobs."""


@dataclass(frozen=True)
class Texts:
    """The prompts and the compared answers, with the means to turn them into text."""

    prompts: Tokens
    sequences: Tokens
    decode: Callable[[Sequence[int]], str]
    end_tokens: Collection[int] = ()

    def context(self, prompt: int, step: int) -> str:
        history = [*self.prompts[prompt][-CONTEXT_TOKENS:], *self.sequences[prompt][:step]]
        return self.decode(history[-CONTEXT_TOKENS:])

    def token(self, token: int | None) -> str | None:
        return None if token is None else self.decode([token])


class TopLogits:
    """Keeps each step's largest logits on the device, so that a flip's margin needs no second pass."""

    def __init__(self) -> None:
        self._steps: list[tuple[Tensor, Tensor]] = []
        self._rows: dict[PromptStep, tuple[int, int]] = {}

    def __call__(self, places: Sequence[PromptStep], step: Step, session: Session) -> None:
        self._rows |= {place: (len(self._steps), row) for row, place in enumerate(places)}
        self._steps.append(step.logits.topk(min(KEPT_LOGITS, step.logits.shape[1]), sorted=False))

    def scores(self, prompt: int, step: int) -> dict[int, float]:
        """Token -> logit. Empty for a step that it has not seen."""
        if (prompt, step) not in self._rows:
            return {}
        index, row = self._rows[prompt, step]
        logits, ids = (part[row].tolist() for part in self._steps[index])
        return dict(zip(ids, logits, strict=True))


def logprobs_at(sequences: Sequence[Generated], prompt: int, step: int) -> dict[int, float]:
    """Token -> logprob, as a server gave them when it generated this step."""
    top = sequences[prompt].top
    return dict(zip(top.ids[step].tolist(), top.logprobs[step].tolist(), strict=True)) if top else {}


def flip_kind(margin: float, tie_margin: float) -> FlipKind:
    return "near_tie" if abs(margin) <= tie_margin else "damage"


def first_difference(baseline: Generated, candidate: Generated) -> int | None:
    """The first step at which the tokens differ, one side has ended, or logits are not finite."""
    for step, (first, second) in enumerate(zip(baseline.tokens, candidate.tokens, strict=False)):
        if first != second:
            return step
    if len(baseline.tokens) == len(candidate.tokens) and baseline.finite and candidate.finite:
        return None
    return min(len(baseline.tokens), len(candidate.tokens))


def find_divergences(
    baseline: Sequence[Generated], candidate: Sequence[Generated], texts: Texts
) -> list[Divergence | None]:
    """One entry for each prompt, without margins. Raises ValueError if a side lacks a sequence."""
    found: list[Divergence | None] = []
    for prompt, (_, *sides) in enumerate(zip(texts.prompts, baseline, candidate, strict=True)):
        if (step := first_difference(*sides)) is None:
            found.append(None)
            continue
        first, second = (side.tokens[step] if step < len(side.tokens) else None for side in sides)
        broke = any(not side.finite and len(side.tokens) == step for side in sides)
        found.append(
            {
                "prompt": prompt,
                "step": step,
                "reason": "not_finite" if broke else "length" if None in (first, second) else "token",
                "baseline_token": first,
                "candidate_token": second,
                "baseline_text": texts.token(first),
                "candidate_text": texts.token(second),
                "context": texts.context(prompt, step),
                "margin": None,
                "candidate_margin": None,
                "kind": None,
            }
        )
    return found


def flipped(divergences: Sequence[Divergence | None]) -> list[Divergence]:
    return [each for each in divergences if each and each["reason"] == "token"]


def margins_from_comparison(flips: Sequence[Divergence], comparison: pd.DataFrame, tie_margin: float) -> None:
    """Complete those of `flips` whose two tokens the comparison saw too."""
    steps = comparison.set_index(["prompt", "step"])
    for flip in flips:
        if (flip["prompt"], flip["step"]) not in steps.index:
            continue
        row = steps.loc[flip["prompt"], flip["step"]]
        seen = (row.baseline_token, row.candidate_token) == (flip["baseline_token"], flip["candidate_token"])
        if seen and row.finite:
            _set_margins(flip, float(row.margin), float(row.candidate_margin), tie_margin)


def margins_from_scores(flips: Sequence[Divergence], sides: Sequence[Scores], tie_margin: float) -> None:
    """Complete those of `flips` whose two tokens each side scored as it generated."""
    for flip in flips:
        own, other = flip["baseline_token"], flip["candidate_token"]
        baseline, candidate = (scores(flip["prompt"], flip["step"]) for scores in sides)
        if {own, other} <= baseline.keys() & candidate.keys():
            margins = baseline[own] - baseline[other], candidate[other] - candidate[own]
            _set_margins(flip, *margins, tie_margin)


def add_margins(
    flips: Sequence[Divergence],
    scorers: Sequence[Scorer],
    texts: Texts,
    batch_size: int,
    tie_margin: float,
    on_progress: Advance,
) -> None:
    """Replay both sides up to each flip, and read there the logits of its two tokens."""
    prompts = [texts.prompts[flip["prompt"]] for flip in flips]
    sequences = [texts.sequences[flip["prompt"]][: flip["step"] + 1] for flip in flips]
    for scored in zip(*(scorer.score(prompts, sequences, batch_size) for scorer in scorers), strict=True):
        step, live, _ = scored[0]
        on_progress(len(live))
        for row, flip in enumerate(flips[index] for index in live):
            if flip["step"] != step:
                continue
            own, other = flip["baseline_token"], flip["candidate_token"]
            baseline, candidate = (each.output.logits[row].double() for each in scored)
            scored_by_both = max(own or 0, other or 0) < min(len(baseline), len(candidate))
            if scored_by_both and baseline.isfinite().all() and candidate.isfinite().all():
                margins = float(baseline[own] - baseline[other]), float(candidate[other] - candidate[own])
                _set_margins(flip, *margins, tie_margin)


def _set_margins(flip: Divergence, margin: float, candidate_margin: float, tie_margin: float) -> None:
    flip["margin"], flip["candidate_margin"] = margin, candidate_margin
    flip["kind"] = flip_kind(margin, tie_margin)


def compared_steps(baseline: Sequence[Generated], divergences: Sequence[Divergence | None]) -> list[int]:
    """For each prompt, the steps that both sides took from the same history."""
    return [
        len(generated.tokens) if each is None else each["step"] + (each["reason"] == "token")
        for generated, each in zip(baseline, divergences, strict=True)
    ]


def transcripts(
    prompts: Sequence[Prompt],
    decode: Callable[[Sequence[int]], str],
    baseline: Sequence[Generated],
    candidate: Sequence[Generated],
    divergences: Sequence[Divergence | None],
    comparison: pd.DataFrame | None,
) -> list[PromptResult]:
    results: list[PromptResult] = []
    for prompt, first, second, divergence in zip(prompts, baseline, candidate, divergences, strict=True):
        texts = [decode(first.tokens), decode(second.tokens)]
        shared = decode(first.tokens[: divergence["step"]]) if divergence else texts[0]
        results.append(
            {
                "prompt_tokens": prompt.tokens,
                "baseline_tokens": first.tokens,
                "candidate_tokens": second.tokens,
                "text": prompt.text,
                # The sides can part inside a character that takes several tokens.
                "shared_text": _common_start([shared, *texts]),
                "baseline_text": texts[0],
                "candidate_text": texts[1],
                "divergence": divergence,
            }
        )
    if comparison is not None:
        by_prompt = finite_steps(comparison).groupby("prompt").kl.mean().to_dict()
        for index, result in enumerate(results):
            result["mean_kl"] = by_prompt.get(index)
    return results


def _common_start(texts: Sequence[str]) -> str:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))
    return "".join(column[0] for column in columns)
