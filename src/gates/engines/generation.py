"""Greedy generation in a session, whose slots take the next prompts as their sequences end."""

from collections import deque
from collections.abc import Callable, Collection, Sequence

import torch

from gates.engines.protocols import NOT_FINITE, Advance, Generated, Session, Step, Tokens
from gates.settings.generation import GenerationSettings

# Decode steps between two looks at the tokens. What a sequence generates past its end is dropped.
BURST = {"cuda": 16, "cpu": 1}

PromptStep = tuple[int, int]
"""(prompt, step)."""
Watch = Callable[[Sequence[PromptStep], Step, Session], None]
"""Called after each step with the place of each row, which may lie past its sequence's end."""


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
