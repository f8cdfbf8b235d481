"""Greedy generation in a session, and the likeliest tokens of teacher-forced steps."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor

from gates.engines.protocols import ABSENT, NOT_FINITE, Advance, Generated, Scored, Session, Step, Tokens, Top
from gates.settings.generation import GenerationSettings

# Decode steps between two looks at the tokens. What a sequence generates past its end is dropped.
BURST = {"cuda": 16, "cpu": 1}

PromptStep = tuple[int, int]
"""(prompt, step)."""
Watch = Callable[[Sequence[PromptStep], Step, Session], None]
"""Called after each step with the place of each row, which may lie past its sequence's end."""
OWN = 10
"""A side's likeliest tokens, which are kept beside the wanted ones."""


def generate_in(
    session: Session,
    device: torch.device,
    prompts: Tokens,
    settings: GenerationSettings,
    end_tokens: Collection[int],
    on_progress: Advance | None = None,
    watch: Watch | None = None,
) -> list[Generated]:
    """`session` was opened with `slot_lengths`."""
    limit = settings.max_new_tokens
    results = [Generated() for _ in prompts]
    waiting = deque(range(len(prompts)))
    free = deque(range(min(len(prompts), settings.batch_size)))
    running: dict[int, int] = {}  # slot -> prompt

    def watched(slots: list[int], ahead: int, step: Step) -> torch.Tensor:
        if watch:
            watch(
                [(running[slot], len(results[running[slot]].tokens) + ahead) for slot in slots], step, session
            )
        return step.tokens

    def record(slot: int, tokens: list[int]) -> None:
        result = results[running[slot]]
        before, ended = len(result.tokens), False
        for token in tokens:
            result.finite = token != NOT_FINITE
            if result.finite:
                result.tokens.append(token)
            ended = not result.finite or len(result.tokens) == limit
            if ended := ended or (settings.stop_at_eos and token in end_tokens):
                del running[slot]
                free.append(slot)
                break
        if on_progress:
            on_progress((limit if ended else len(result.tokens)) - before)

    while waiting or running:
        if waiting and free:
            slots = [free.popleft() for _ in range(min(len(waiting), len(free)))]
            running |= {slot: waiting.popleft() for slot in slots}
            first = session.prefill_many(slots, [prompts[running[slot]] for slot in slots], limit - 1)
            history = watched(slots, 0, first)[None]
        else:
            slots = sorted(running)
            so_far = [results[running[slot]].tokens for slot in slots]
            tokens = torch.tensor([each[-1] for each in so_far], device=device)
            history = tokens.new_empty(min(BURST[device.type], limit - max(map(len, so_far))), len(slots))
            for ahead, row in enumerate(history):
                tokens = watched(slots, ahead, session.decode(slots, tokens))
                row.copy_(tokens)
        for slot, chosen in zip(slots, history.T.tolist(), strict=True):
            record(slot, chosen)
    return results


def tops_of(
    stream: Iterable[Scored], wanted: Sequence[Top], on_progress: Advance | None = None, own: int = OWN
) -> list[Top]:
    """`wanted` has a row for each step of `stream`. No step's logits outlive it."""
    width = max((top.ids.shape[1] for top in wanted), default=0)
    ids = [torch.full((len(top.ids), 1 + own + width), ABSENT) for top in wanted]
    logprobs = [torch.empty(each.shape) for each in ids]
    for each, top in zip(ids, wanted, strict=True):
        each[:, 1 + own : 1 + own + top.ids.shape[1]] = top.ids
    for step, live, (logits, tokens) in stream:
        rows = torch.stack([ids[prompt][step] for prompt in live]).to(logits.device)
        best = logits.topk(min(own, logits.shape[1])).indices
        rows[:, 0], rows[:, 1 : 1 + best.shape[1]] = tokens.clamp(min=0), best  # the sampler settles a tie
        rows[rows >= logits.shape[1]] = ABSENT
        found = logits.double().log_softmax(1).gather(1, rows.clamp(min=0)).float()
        found[~logits.isfinite().all(1)] = torch.nan
        for prompt, row, values in zip(live, rows.cpu(), found.cpu(), strict=True):
            ids[prompt][step], logprobs[prompt][step] = row, values
        if on_progress:
            on_progress(len(live))
    return [_tidied(*pair) for pair in zip(ids, logprobs, strict=True)]


def _tidied(ids: Tensor, logprobs: Tensor) -> Top:
    """Each id once, the likeliest first."""
    listed, order = ids.sort(dim=1, stable=True)
    repeated = torch.zeros_like(ids, dtype=torch.bool).scatter(
        1, order[:, 1:], listed[:, 1:] == listed[:, :-1]
    )
    ids = ids.masked_fill(repeated, ABSENT)
    logprobs, order = logprobs.masked_fill(ids == ABSENT, -torch.inf).sort(
        dim=1, descending=True, stable=True
    )
    return Top(ids.gather(1, order), logprobs)
