"""Teacher forcing: feed several engines the same tokens through decode, and compare every step's logits."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from gates.engines.protocols import NOT_FINITE, Engine, Step

Tokens = Sequence[Sequence[int]]
Advance = Callable[[int], None]

OVERLAP = 10
# Rows leave a batch in groups of this many, since each new number of rows costs a CUDA graph.
_ROW_GROUP = 8
_WHOLE_COLUMNS = ("baseline_token", "candidate_token")
_FLAG_COLUMNS = ("finite", "identical", "top_k_equal")


class ForcedStep(NamedTuple):
    step: int
    prompts: list[int]
    """The prompt of each row."""
    outputs: list[Step]
    """One for each engine."""


def teacher_force(
    engines: Sequence[Engine], prompts: Tokens, sequences: Tokens, batch_size: int
) -> Iterator[ForcedStep]:
    """Yield the logits that precede each token of `sequences`. The last token of each is never fed."""
    order = sorted((i for i, each in enumerate(sequences) if each), key=lambda i: -len(sequences[i]))
    batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    if not batches:
        return
    lengths = [len(prompts[i]) + len(sequences[batch[0]]) - 1 for batch in batches for i in batch]
    sessions = [engine.open(sorted(lengths, reverse=True)[:batch_size]) for engine in engines]
    for batch in batches:
        steps = len(sequences[batch[0]])
        padded = torch.tensor([[*sequences[i], *[0] * (steps - len(sequences[i]))] for i in batch])
        fed = [padded.T.contiguous().to(engine.device) for engine in engines]  # [steps, rows]
        for slot, prompt in enumerate(batch):
            outputs = [_copy(session.prefill(slot, prompts[prompt], steps - 1), 1) for session in sessions]
            yield ForcedStep(0, [prompt], outputs)
        for step in range(1, steps):
            live = [i for i in batch if len(sequences[i]) > step]
            rows = min(len(batch), len(live) + -len(live) % _ROW_GROUP)
            outputs = [
                _copy(session.decode(list(range(rows)), tokens[step - 1, :rows]), len(live))
                for session, tokens in zip(sessions, fed, strict=True)
            ]
            yield ForcedStep(step, live, outputs)


def _copy(step: Step, rows: int) -> Step:
    # Two engines that wrote into one buffer would otherwise always agree.
    return Step(step.logits[:rows].clone(), step.tokens[:rows].clone())


def compare(
    baseline: Engine,
    candidate: Engine,
    prompts: Tokens,
    sequences: Tokens,
    batch_size: int,
    top_k: int = 1,
    on_progress: Advance | None = None,
) -> pd.DataFrame:
    """One row for each token of `sequences`, by `prompt` and `step`, with the columns of `measure`."""
    return compare_pairs([(baseline, candidate)], prompts, sequences, batch_size, top_k, on_progress)[0]


def compare_pairs(
    pairs: Sequence[tuple[Engine, Engine]],
    prompts: Tokens,
    sequences: Tokens,
    batch_size: int,
    top_k: int = 1,
    on_progress: Advance | None = None,
) -> list[pd.DataFrame]:
    """`compare` for several pairs, in which each engine runs once."""
    engines = {id(engine): engine for pair in pairs for engine in pair}
    total = sum(map(len, sequences))
    tables = [
        torch.empty(total, len(COLUMNS), dtype=torch.float64, device=first.device) for first, _ in pairs
    ]
    index: list[tuple[int, int]] = []
    for forced in teacher_force(list(engines.values()), prompts, sequences, batch_size):
        outputs = dict(zip(engines, forced.outputs, strict=True))
        rows = slice(len(index), len(index) + len(forced.prompts))
        for table, (first, second) in zip(tables, pairs, strict=True):
            measured = measure(outputs[id(first)], outputs[id(second)], top_k)
            table[rows] = torch.stack([measured[name].double() for name in COLUMNS], dim=1)
        index += [(prompt, forced.step) for prompt in forced.prompts]
        if on_progress:
            on_progress(len(forced.prompts))
    return [_frame(table, index) for table in tables]


def _frame(table: Tensor, index: list[tuple[int, int]]) -> pd.DataFrame:
    frame = pd.DataFrame(table.cpu().numpy(), columns=COLUMNS)
    frame = frame.astype(dict.fromkeys(_WHOLE_COLUMNS, int) | dict.fromkeys(_FLAG_COLUMNS, bool))
    frame = pd.concat([pd.DataFrame(index, columns=["prompt", "step"]), frame], axis=1)
    return frame.sort_values(["prompt", "step"], ignore_index=True)


COLUMNS = (
    *_WHOLE_COLUMNS,
    *_FLAG_COLUMNS,
    *("kl", "top10_overlap", "relative_l2", "abs_error", "probability_change"),
    *("margin", "candidate_margin", "margin_error", "top_k_error"),
)


def measure(baseline: Step, candidate: Step, top_k: int) -> dict[str, Tensor]:
    """[rows] each, in float64 on the baseline's device. Where `finite` is False the rest mean nothing."""
    device = baseline.logits.device
    logits, tokens = candidate.logits.to(device), candidate.tokens.to(device)
    a, b = baseline.logits.double(), logits.double()
    chosen_a, chosen_b = baseline.tokens.clamp(min=0)[:, None], tokens.clamp(min=0)[:, None]
    log_a, log_b = a.log_softmax(1), b.log_softmax(1)
    error = b - a
    count = min(max(OVERLAP, top_k), a.shape[1])
    best_a, best_b = a.topk(count), b.topk(count)
    # Ids are matched by the baseline's score for them, so that the order within an exact tie is free.
    scored = a.gather(1, best_b.indices)
    tenth = best_a.values[:, :OVERLAP].amin(1, keepdim=True)
    best_errors = error.gather(1, best_a.indices)
    return {
        "baseline_token": baseline.tokens,
        "candidate_token": tokens,
        "finite": (
            a.isfinite().all(1)
            & b.isfinite().all(1)
            & (baseline.tokens != NOT_FINITE)
            & (tokens != NOT_FINITE)
        ),
        "identical": same_bits(baseline.logits, logits),
        "kl": (log_a.exp() * (log_a - log_b)).sum(1).clamp(min=0),
        "top10_overlap": (scored[:, :OVERLAP] >= tenth).double().mean(1),
        "relative_l2": relative_l2(a, b),
        "abs_error": error.abs().amax(1),
        "probability_change": (log_b.gather(1, chosen_a).exp() - log_a.gather(1, chosen_a).exp())[:, 0],
        "margin": (a.gather(1, chosen_a) - a.gather(1, chosen_b))[:, 0],
        "candidate_margin": (b.gather(1, chosen_b) - b.gather(1, chosen_a))[:, 0],
        "margin_error": (best_errors[:, 0] - best_errors[:, min(1, count - 1)]).abs(),
        "top_k_equal": (scored[:, :top_k] == best_a.values[:, :top_k]).all(1),
        "top_k_error": best_errors[:, :top_k].abs().amax(1),
    }


def relative_l2(reference: Tensor, other: Tensor) -> Tensor:
    """[rows, width] -> [rows] in float64. Finite for any finite fp32 values, also against all zeros."""
    reference, other = reference.double(), other.double()
    return (other - reference).norm(dim=1) / reference.norm(dim=1).clamp(min=1e-30)


def same_bits(first: Tensor, second: Tensor) -> Tensor:
    """[rows, width] fp32 -> [rows]."""
    return (first.view(torch.int32) == second.view(torch.int32)).all(1)
