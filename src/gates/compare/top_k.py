"""The comparison of sides that give only their likeliest tokens.

KL over the tokens that both sides scored, with one bucket for all others, is a lower bound of the full KL.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, cast

import pandas as pd
import torch
from torch import Tensor

from gates.common.progress import progress
from gates.compare.divergence import Texts
from gates.compare.logits import COLUMNS, comparison_frame
from gates.compare.measures import OVERLAP, kl_divergence
from gates.engines.generation import OWN
from gates.engines.protocols import ABSENT, Advance, Generated, Runner, Tokens, Top

# k -> the smallest top-k share of the full KL that was measured. docs/method.md has the method.
WORST_RATIOS = {1: 0.23, 5: 0.61, 20: 0.83, 100: 0.94}
# What fp32 logprobs leave of a sum's distance from 1.
_LEAST_REST = 1e-6

ScoreTop = Callable[[Tokens, Tokens, Sequence[Top], Advance], list[Top]]
"""(prompts, sequences, the other side's tops, progress) -> a side's logprobs before each token."""


class TopKBound(NamedTuple):
    """Says that each KL was taken over the top k alone, and so is too low."""

    k: int
    ratio: float
    """The smallest top-k share of the full KL that was measured."""


def bound_of(runners: Sequence[Runner]) -> TopKBound | None:
    """None where every runner gives all its logits."""
    limits = [server["top_k"] for runner in runners if (server := runner.describe().server)]
    return bound_at(min(limits)) if limits else None


def bound_at(k: int) -> TopKBound:
    return TopKBound(k, WORST_RATIOS[max(measured for measured in WORST_RATIOS if measured <= k)])


def compare_by_top_k(
    generations: Sequence[list[Generated]], leader: int, score: ScoreTop, texts: Texts, follower: str
) -> pd.DataFrame:
    return compare_tops(*tops_along(generations, leader, score, texts, follower), ends=texts.end_tokens)


def tops_along(
    generations: Sequence[list[Generated]], leader: int, score: ScoreTop, texts: Texts, follower: str
) -> tuple[list[Top], list[Top]]:
    """Both sides' logprobs along `texts.sequences`, with which the generations of side `leader` begin.

    `score` is the other side's. It gets only the sequences that its own generation has not scored already.
    """
    sequences = texts.sequences
    led = [top for top in map(_known, generations[leader], sequences) if top is not None]
    followed = dict(enumerate(map(_known, generations[1 - leader], sequences)))
    if unknown := [prompt for prompt, top in followed.items() if top is None]:
        prompts, asked = ([each[prompt] for prompt in unknown] for each in (texts.prompts, sequences))
        with progress(f"Scoring with the {follower}", sum(map(len, asked))) as advance:
            followed |= zip(unknown, score(prompts, asked, [led[i] for i in unknown], advance), strict=True)
    tops = cast(list[Top], list(followed.values()))
    return (tops, led) if leader else (led, tops)


def scorer_of(runner: Runner, batch_size: int) -> ScoreTop:
    return lambda prompts, sequences, wanted, advance: runner.score_top(
        prompts, sequences, batch_size, wanted, advance
    )


def _known(generated: Generated, tokens: Sequence[int]) -> Top | None:
    """The logprobs that a generation gave before each of `tokens`, if it had that very history."""
    same_history = (
        len(generated.tokens) >= len(tokens) and generated.tokens[: len(tokens)][:-1] == tokens[:-1]
    )
    if generated.top is None or not same_history:
        return None
    return Top(*(part[: len(tokens)] for part in generated.top))


def compare_tops(
    baseline: Sequence[Top], candidate: Sequence[Top], ends: Collection[int] = ()
) -> pd.DataFrame:
    """As `compare_pairs` gives it, with `covered`, and NaN in the columns that need all logits.

    A step that a side gave nothing for has no row, and lowers every other step's `covered` instead.
    """
    names, tables, index = [*COLUMNS, "covered"], [], []
    for prompt, (first, second) in enumerate(zip(baseline, candidate, strict=True)):
        if not (first.ids.numel() and second.ids.numel()):
            continue
        answered = (first.ids[:, 0] != ABSENT) & (second.ids[:, 0] != ABSENT)
        measured, unknown = _measure(first, second, ends), torch.full((len(answered),), torch.nan)
        tables.append(torch.stack([measured.get(name, unknown).double() for name in names], dim=1)[answered])
        index += [(prompt, step) for step in answered.nonzero().flatten().tolist()]
    frame = comparison_frame(torch.cat([torch.empty(0, len(names)), *tables]), index, names)
    return frame.assign(covered=frame.covered * len(frame) / max(1, sum(len(top.ids) for top in baseline)))


def _measure(baseline: Top, candidate: Top, ends: Collection[int]) -> dict[str, Tensor]:
    a, b = baseline.logprobs.double(), candidate.logprobs.double()
    a_of_b, b_of_a = _look_up(baseline, candidate.ids), _look_up(candidate, baseline.ids)
    shared = a.isfinite() & b_of_a.isfinite()
    masses = [torch.where(shared, side.exp(), 0).sum(1, keepdim=True) for side in (a, b_of_a)]
    log_a, log_b = (  # an outcome that is 1 on both sides adds nothing
        torch.cat((torch.where(shared, side, 0), (1 - mass).clamp(min=_LEAST_REST).log()), dim=1)
        for side, mass in zip((a, b_of_a), masses, strict=True)
    )
    k = min(a.shape[1], b.shape[1])
    # Where a side does not list an end token, it gets the probability nearest to the other side's.
    (least_a, most_a), (least_b, most_b) = _end_range(baseline, ends), _end_range(candidate, ends)
    measured = {
        "baseline_token": baseline.ids[:, 0],
        "candidate_token": candidate.ids[:, 0],
        "finite": ~(a.isnan().any(1) | b.isnan().any(1)),
        "identical": torch.zeros(len(a)),
        "top_k_equal": torch.zeros(len(a)),
        "kl": kl_divergence(log_a, log_b),
        "reverse_kl": kl_divergence(log_b, log_a),
        "baseline_end": least_a.maximum(least_b.minimum(most_a)),
        "candidate_end": least_b.maximum(least_a.minimum(most_b)),
        "covered": masses[0][:, 0].clamp(max=1),
        "probability_change": b_of_a[:, 0].exp() - a[:, 0].exp(),
        # A token that a side did not list is at least as far behind as the last of its top k.
        "margin": a[:, 0] - a_of_b[:, 0].where(a_of_b[:, 0].isfinite(), _last(a[:, :k])),
        "candidate_margin": b[:, 0] - b_of_a[:, 0].where(b_of_a[:, 0].isfinite(), _last(b[:, :k])),
    }
    if k >= OVERLAP:
        measured["top10_overlap"] = (a_of_b[:, :OVERLAP] >= _last(a[:, :OVERLAP])[:, None]).double().mean(1)
    return measured


def _end_range(top: Top, ends: Collection[int]) -> tuple[Tensor, Tensor]:
    """The least and the most probability that the end tokens can have at each step."""
    listed = _look_up(top, torch.tensor([list(ends)], dtype=torch.int64).expand(len(top.ids), -1)).exp()
    # Beyond its likeliest tokens, a row may list chosen ones, which bound nothing.
    unlisted = _last(top.logprobs[:, :OWN].double()).exp()
    return listed.sum(1), listed.sum(1) + unlisted * (listed == 0).any(1)


def _look_up(top: Top, ids: Tensor) -> Tensor:
    """Its logprob for each of [steps, n] ids, and -inf where it has none."""
    listed, order = top.ids.sort(1)
    places = torch.searchsorted(listed, ids.contiguous()).clamp(max=listed.shape[1] - 1)
    found = (listed.gather(1, places) == ids) & (ids != ABSENT)
    return torch.where(found, top.logprobs.gather(1, order.gather(1, places)).double(), -torch.inf)


def _last(logprobs: Tensor) -> Tensor:
    return logprobs.nan_to_num(neginf=0.0).amin(1)
