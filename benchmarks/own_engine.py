"""Times the project's engine."""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch

from gates.engines.native.engine import NativeEngine

WARM_STEPS = 3
REPEATS = 3
STEPS = 8
MIDDLE = WARM_STEPS + STEPS + REPEATS * STEPS // 2  # the tokens that a row has gained in mid-timing

Quiet = Callable[[], AbstractContextManager[None]]
"""Keeps others off the GPU."""


def median_seconds(work: Callable[[], object], repeats: int = REPEATS) -> float:
    """After one run to warm up."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        work()
        event.record()
    events[-1].synchronize()
    return statistics.median(events[i].elapsed_time(events[i + 1]) for i in range(repeats)) / 1000


def step_cost(engine: NativeEngine, rows: int, context: int, quiet: Quiet) -> tuple[float, int]:
    """The seconds of a greedy step, and the bytes of weights that it reads.

    Each row has a cache of its own random values, so the rows choose different experts.
    """
    room = WARM_STEPS + (REPEATS + 1) * STEPS
    session, slots = engine.open([context + room] * rows), list(range(rows))
    for part in session.cache.pool.split(1 << 28):  # torch draws no values in FP8
        part.copy_(torch.randn_like(part, dtype=torch.bfloat16))
    for slot in slots:
        session.reserve(slot, context, room)
    tokens = torch.arange(rows, device=engine.device)

    def decode(steps: int) -> None:
        nonlocal tokens
        for _ in range(steps):
            tokens = session.decode(slots, tokens).tokens

    decode(WARM_STEPS)
    with quiet():
        seconds = median_seconds(lambda: decode(STEPS)) / STEPS
    return seconds, engine.weight_bytes_read(session)


def prefill_seconds(engine: NativeEngine, length: int, quiet: Quiet) -> float:
    prefill = partial(engine.open([length]).prefill_many, [0], [range(length)], 0, replay=True)
    prefill()
    with quiet():
        return median_seconds(prefill)
