"""Times prefill and decode of both engines, in turns, so that drift in the machine hits both alike."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any, Literal, NamedTuple

import torch

from gates.engines.devices import read_bandwidth
from gates.engines.engine import Engine
from gates.engines.protocols import Advance, Session, Tokens
from gates.results.check import SIDES, SideName
from gates.results.throughput import Timing
from gates.settings.gate import ThroughputSettings
from gates.sides.side import Side
from gates.sides.workload import Workload

Phase = Literal["prefill", "decode"]
PHASES: tuple[Phase, Phase] = ("prefill", "decode")


class _Span(NamedTuple):
    tokens: int
    start: Any
    end: Any
    """Both are what `_now` gives."""

    def speed(self) -> float:
        if isinstance(self.end, float):
            return self.tokens / (self.end - self.start)
        self.end.synchronize()
        return self.tokens / self.start.elapsed_time(self.end) * 1000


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


class Timed(NamedTuple):
    timings: list[Timing]
    comparable: bool
    """The ratio of the two sides' speeds means something."""
    notes: list[str]


def engine_schedule(
    settings: ThroughputSettings, workload: Workload, sides: Sequence[Side], graphs: bool = False
) -> Schedule:
    """The CPU's speeds say nothing about a GPU, and CUDA graphs hardly vary: both are timed briefly."""
    on_cpu, room = any(side.device.type == "cpu" for side in sides), min(side.model.context for side in sides)
    brief = graphs and settings.min_speedup is None
    context, steps, repeats = (8, 2, 3) if on_cpu else (256, 16, 3) if brief else (256, 32, 5)
    steps = min(settings.steps or steps, room // 2)
    context = min(settings.context or context, room - 1 - steps)
    batch = 2 if on_cpu else max(2, workload.settings.batch_size)
    return Schedule((1, batch), context, steps, settings.repeats or repeats)


def timing_row(
    side: SideName, phase: Phase, batch: int, schedule: Schedule, speeds: Sequence[float]
) -> Timing:
    """`speeds` are the tokens a second of each repeat."""
    return {
        "side": side,
        "phase": phase,
        "batch": batch,
        "context": schedule.context,
        "repeats": schedule.repeats,
        "tokens_per_second": statistics.median(speeds),
        "spread": spread(speeds),
        "speedup": None,
        "bandwidth_share": None,
    }


def spread(values: Sequence[float]) -> float:
    return (max(values) - min(values)) / statistics.median(values)


def time_sides(
    engines: Sequence[Engine], prompts: Tokens, schedule: Schedule, on_progress: Advance
) -> list[Timing]:
    """`speedup` is left None. The rows hold real text, since what some heads do depends on their input."""
    text, count = list(chain.from_iterable(prompts)), max(schedule.batches)
    stride = max(1, len(text) // count)  # rows that were alike would all take the same experts
    rows = [list(islice(cycle(text), row * stride, row * stride + schedule.context)) for row in range(count)]
    return [
        timing
        for batch in schedule.batches
        for timing in _time_batch(engines, rows[:batch], schedule, on_progress)
    ]


def _time_batch(
    engines: Sequence[Engine], rows: Tokens, schedule: Schedule, on_progress: Advance
) -> list[Timing]:
    sessions = [engine.open([schedule.length] * len(rows)) for engine in engines]
    rounds: list[list[dict[Phase, _Span]]] = [[] for _ in engines]
    for repeat in range(1 + schedule.repeats):
        for side in (0, 1) if repeat % 2 else (1, 0):
            steps = schedule.steps if repeat else 1  # enough to capture a graph
            rounds[side].append(_round(sessions[side], engines[side].device, rows, steps))
            on_progress(1)

    timings: list[Timing] = []
    for phase in PHASES:
        for name, engine, session, (_warm_up, *measured) in zip(
            SIDES, engines, sessions, rounds, strict=True
        ):
            row = timing_row(name, phase, len(rows), schedule, [each[phase].speed() for each in measured])
            if phase == "decode":
                row["bandwidth_share"] = _share(
                    engine, session, len(rows), schedule, row["tokens_per_second"]
                )
            timings.append(row)
    return timings


def _round(session: Session, device: torch.device, rows: Tokens, steps: int) -> dict[Phase, _Span]:
    slots = list(range(len(rows)))
    start = _now(device)
    step = session.prefill_many(slots, rows, 1 + steps, replay=True)
    prefill = _Span(sum(map(len, rows)), start, _now(device))
    step = session.decode(slots, step.tokens.clone())  # it also loads the new tables of pages
    start = _now(device)
    for _ in range(steps):
        step = session.decode(slots, step.tokens)
    return {"prefill": prefill, "decode": _Span(len(rows) * steps, start, _now(device))}


def _now(device: torch.device) -> float | torch.cuda.Event:
    """On a GPU, an event: the host runs ahead, so that its own time counts only where the device waits."""
    if device.type == "cpu":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def _share(
    engine: Engine, session: Session, batch: int, schedule: Schedule, tokens_per_second: float
) -> float:
    cached = engine.cache_bytes_read(schedule.length - schedule.steps // 2)
    step_bytes = engine.weight_bytes_read(session) + batch * cached
    return step_bytes * tokens_per_second / batch / read_bandwidth(engine.device)
