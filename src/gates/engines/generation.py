"""Greedy generation over many prompts, a batch at a time. A slot is refilled when its sequence ends."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch

from gates.engines.protocols import NOT_FINITE, Engine, Session
from gates.settings.generation import GenerationSettings

# Decode steps between two looks at the tokens. What a sequence generates past its end is dropped.
BURST = {"cuda": 16, "cpu": 1}


@dataclass
class Generated:
    tokens: list[int] = field(default_factory=list)
    finite: bool = True
    """False if the step after `tokens` had logits that were not finite."""


def slot_lengths(prompts: Sequence[Sequence[int]], settings: GenerationSettings) -> list[int]:
    """The slots that generation opens."""
    lengths = (len(prompt) + settings.max_new_tokens - 1 for prompt in prompts)
    return sorted(lengths, reverse=True)[: settings.batch_size]


def _burst(
    session: Session, slots: list[int], last: list[int], steps: int, device: torch.device
) -> list[list[int]]:
    tokens = torch.tensor(last, device=device)
    history = tokens.new_empty(steps, len(slots))
    for row in history:
        tokens = session.decode(slots, tokens).tokens
        row.copy_(tokens)
    return history.T.tolist()


def generate(
    engine: Engine,
    prompts: Sequence[Sequence[int]],
    settings: GenerationSettings,
    end_tokens: Collection[int],
    on_progress: Callable[[int], None] | None = None,
) -> list[Generated]:
    """`on_progress` is given each advance, of `len(prompts) × max_new_tokens` in all."""
    limit = settings.max_new_tokens
    results = [Generated() for _ in prompts]
    if not prompts:
        return results
    longest = slot_lengths(prompts, settings)
    session = engine.open(longest)
    waiting = deque(zip(prompts, results, strict=True))
    free = deque(range(len(longest)))
    running: dict[int, Generated] = {}

    def record(slot: int, tokens: list[int]) -> None:
        result = running[slot]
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
            slot = free.popleft()
            prompt, running[slot] = waiting.popleft()
            record(slot, session.prefill(slot, prompt, limit - 1).tokens.tolist())
            continue
        slots = sorted(running)
        steps = min(BURST[engine.device.type], *(limit - len(result.tokens) for result in running.values()))
        last = [running[slot].tokens[-1] for slot in slots]
        for slot, tokens in zip(slots, _burst(session, slots, last, steps, engine.device), strict=True):
            record(slot, tokens)
    return results
