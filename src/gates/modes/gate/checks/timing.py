"""Times prefill and decode of both sides, in turns, so that drift in the machine hits both alike."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Literal

import torch

from gates.engines.devices import read_bandwidth, synchronize
from gates.engines.engine import Engine
from gates.engines.protocols import Advance, Session, Tokens
from gates.results.check import SIDES
from gates.results.throughput import Timing
from gates.settings.gate import ThroughputSettings

Phase = Literal["prefill", "decode"]


@dataclass(frozen=True)
class Schedule:
    batches: tuple[int, int]
    context: int
    steps: int
    repeats: int

    @property
    def length(self) -> int:
        """Of each row at the end. One decode step comes before the timed ones."""
        return self.context + 1 + self.steps

    @property
    def rounds(self) -> int:
        return len(self.batches) * len(SIDES) * (1 + self.repeats)


def timing_schedule(
    settings: ThroughputSettings, batch_size: int, model_context: int, on_cpu: bool
) -> Schedule:
    """A run on the CPU is kept short, as its speeds say nothing about a GPU."""
    context, steps, repeats = (8, 2, 3) if on_cpu else (256, 32, 5)
    steps = min(settings.steps or steps, model_context // 2)
    context = min(settings.context or context, model_context - 1 - steps)
    batch = 2 if on_cpu else max(2, batch_size)
    return Schedule((1, batch), context, steps, settings.repeats or repeats)


def time_sides(
    engines: Sequence[Engine], prompts: Tokens, schedule: Schedule, on_progress: Advance
) -> list[Timing]:
    """`speedup` is left None. The rows hold real text, since what some heads do depends on their input."""
    text = cycle(chain.from_iterable(prompts))
    rows = [list(islice(text, schedule.context)) for _ in range(max(schedule.batches))]
    return [
        timing
        for batch in schedule.batches
        for timing in _time_batch(engines, rows[:batch], schedule, on_progress)
    ]


def _time_batch(
    engines: Sequence[Engine], rows: Tokens, schedule: Schedule, on_progress: Advance
) -> list[Timing]:
    sessions = [engine.open([schedule.length] * len(rows)) for engine in engines]
    rounds: list[list[dict[Phase, float]]] = [[] for _ in engines]
    for repeat in range(1 + schedule.repeats):
        for side in (0, 1) if repeat % 2 else (1, 0):
            rounds[side].append(_round(sessions[side], engines[side].device, rows, schedule.steps))
            on_progress(1)

    timings: list[Timing] = []
    phases: tuple[Phase, Phase] = ("prefill", "decode")
    for phase in phases:
        for name, engine, (_warm_up, *measured) in zip(SIDES, engines, rounds, strict=True):
            speeds = [each[phase] for each in measured]
            median = statistics.median(speeds)
            timings.append(
                {
                    "side": name,
                    "phase": phase,
                    "batch": len(rows),
                    "context": schedule.context,
                    "repeats": schedule.repeats,
                    "tokens_per_second": median,
                    "spread": (max(speeds) - min(speeds)) / median,
                    "speedup": None,
                    "bandwidth_share": _share(engine, len(rows), schedule, median)
                    if phase == "decode"
                    else None,
                }
            )
    return timings


def _round(session: Session, device: torch.device, rows: Tokens, steps: int) -> dict[Phase, float]:
    """Tokens a second in each phase."""

    def now() -> float:
        synchronize(device)
        return time.perf_counter()

    slots = list(range(len(rows)))
    start = now()
    firsts = [session.prefill(slot, row, 1 + steps).tokens.clone() for slot, row in enumerate(rows)]
    prefill_seconds = now() - start
    step = session.decode(slots, torch.cat(firsts))  # the host waits once, for the new block tables
    start = now()
    for _ in range(steps):
        step = session.decode(slots, step.tokens)
    decode_seconds = now() - start
    return {"prefill": sum(map(len, rows)) / prefill_seconds, "decode": len(rows) * steps / decode_seconds}


def _share(engine: Engine, batch: int, schedule: Schedule, tokens_per_second: float) -> float:
    step_bytes = engine.bytes_read + batch * engine.cache_bytes_read(schedule.length - schedule.steps // 2)
    return step_bytes * tokens_per_second / batch / read_bandwidth(engine.device)
