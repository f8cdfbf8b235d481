"""Times the project's engine."""

import statistics
from collections.abc import Callable

import torch

from gates.engines.native.engine import NativeEngine

WARM_STEPS = 3
REPEATS = 3
STEPS = 8


def median_seconds(work: Callable[[], object], repeats: int = REPEATS) -> float:
    """After one run to warm up."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        work()
        event.record()
    events[-1].synchronize()
    return statistics.median(events[i].elapsed_time(events[i + 1]) for i in range(repeats)) / 1000


def step_seconds(engine: NativeEngine, rows: int, context: int) -> float:
    """Greedy decode from a cache filled with random values, which costs what any other content would."""
    room = WARM_STEPS + (REPEATS + 1) * STEPS
    session, slots = engine.open([context + room] * rows), list(range(rows))
    session.cache.pool.normal_()
    for slot in slots:
        session.reserve(slot, context, room)
    tokens = torch.arange(rows, device=engine.device)

    def decode(steps: int) -> None:
        nonlocal tokens
        for _ in range(steps):
            tokens = session.decode(slots, tokens).tokens

    decode(WARM_STEPS)
    return median_seconds(lambda: decode(STEPS)) / STEPS


def prefill_seconds(engine: NativeEngine, length: int) -> float:
    session = engine.open([length])
    return median_seconds(lambda: session.prefill(0, range(length), 0))
