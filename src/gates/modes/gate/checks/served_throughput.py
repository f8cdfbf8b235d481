"""The throughput check of a run with a server: the waits and speeds that a client sees."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, cycle, islice

from gates.common.errors import InputError
from gates.common.progress import progress
from gates.engines.protocols import Runner
from gates.engines.server.api import Stream
from gates.engines.server.live import LiveServer
from gates.modes.gate.checks.throughput import judge_speed, with_speedups
from gates.modes.gate.checks.timing import Phase, Schedule
from gates.results.check import SIDES, SideName
from gates.results.throughput import NoMemory, ServedTiming, ThroughputCheck, Timing
from gates.sides.job import Job

CONTEXT, STEPS, REPEATS = 64, 16, 3
"""Short, since a server may be on a CPU, or have users."""
LEAST_STEP_SECONDS = 1e-4
"""Faster than any server decodes."""


def require_measurable(job: Job) -> None:
    """For a run with a remote side."""
    settings = job.settings.gate.throughput
    if settings.max_memory_gib is not None:
        raise InputError(
            "gate.throughput.max_memory_gib cannot be measured in a run with a server. Remove it."
        )
    if settings.min_speedup is not None and any(side.policy.server.url is None for side in job.sides):
        raise InputError(
            "gate.throughput.min_speedup compares a server only with another running server. "
            "Set both baseline.server.url and policy.server.url, or remove the limit."
        )


def served_throughput(job: Job, runners: Sequence[Runner]) -> ThroughputCheck:
    settings = job.settings.gate.throughput
    servers = {name: each for name, each in zip(SIDES, runners, strict=True) if isinstance(each, LiveServer)}
    timings: list[Timing] = []
    notes = []
    if settings.enabled and servers:
        schedule = _schedule(job, servers)
        timings = list(_time(job, servers, schedule))
        notes.append(
            f"A server's times are a client's, for prompts of {schedule.context} tokens and {schedule.steps} "
            f"more after the first: medians of {schedule.repeats} repeats, and ± is half of their range."
        )
    if len(servers) == len(SIDES):
        timings = with_speedups(timings)
    elif timings:
        notes.append("Speed is compared only between two running servers.")
    speedup, fast, speed = judge_speed(timings, settings.min_speedup)
    unseen: NoMemory = {
        "weight_bytes_held": None,
        "weight_bytes_read": None,
        "peak_bytes": None,
        "peak_measured": False,
    }
    return {
        "passed": fast,
        "decides": settings.min_speedup is not None,
        "summary": f"{speed}; a server's memory is not measured.",
        "timings": timings,
        "speedup": speedup,
        "baseline": unseen,
        "candidate": unseen.copy(),
        "min_speedup": settings.min_speedup,
        "max_memory_bytes": None,
        "notes": notes,
    }


def _schedule(job: Job, servers: Mapping[SideName, LiveServer]) -> Schedule:
    settings = job.settings.gate.throughput
    room = min(job.model.context, *(each.server["context"] or job.model.context for each in servers.values()))
    steps = min(settings.steps or STEPS, room // 2)
    context = min(settings.context or CONTEXT, room - 2 - steps)
    return Schedule(
        (1, max(2, job.settings.generation.batch_size)), context, steps, settings.repeats or REPEATS
    )


def _time(job: Job, servers: Mapping[SideName, LiveServer], schedule: Schedule) -> Iterator[ServedTiming]:
    """In turns, so that drift hits both alike. The first round warms up."""
    text = cycle(chain.from_iterable(job.prompt_tokens))
    rounds: dict[tuple[int, SideName], list[list[Stream]]] = {}
    with progress("Timing", len(schedule.batches) * len(servers) * (1 + schedule.repeats)) as advance:
        for batch in schedule.batches:
            for repeat in range(1 + schedule.repeats):
                rows = [list(islice(text, schedule.context)) for _ in range(batch)]
                for name in sorted(servers, reverse=bool(repeat % 2)):
                    rounds.setdefault((batch, name), []).append(
                        servers[name].stream(rows, 1 + schedule.steps)
                    )
                    advance(1)
    phases: tuple[Phase, Phase] = ("prefill", "decode")
    for (batch, name), (_warm_up, *measured) in rounds.items():
        for phase in phases:
            speeds, latencies = zip(*(_figures(each, phase, schedule) for each in measured), strict=True)
            yield {
                "side": name,
                "phase": phase,
                "batch": batch,
                "context": schedule.context,
                "repeats": schedule.repeats,
                "tokens_per_second": statistics.median(speeds),
                "spread": _spread(speeds),
                "speedup": None,
                "bandwidth_share": None,
                "latency_seconds": statistics.median(latencies),
                "latency_spread": _spread(latencies),
            }


def _figures(streams: Sequence[Stream], phase: Phase, schedule: Schedule) -> tuple[float, float]:
    """Tokens a second of all requests together, and the median request's latency."""
    firsts, lasts = [each.seconds[0] for each in streams], [each.seconds[-1] for each in streams]
    if phase == "prefill":
        return len(streams) * schedule.context / max(firsts), statistics.median(firsts)
    # The tokens of an answer that a proxy held back come all at once, and took its whole time.
    least = LEAST_STEP_SECONDS * schedule.steps
    starts = [first if last - first > least else 0 for first, last in zip(firsts, lasts, strict=True)]
    each_token = [(last - start) / schedule.steps for start, last in zip(starts, lasts, strict=True)]
    return len(streams) * schedule.steps / (max(lasts) - min(starts)), statistics.median(each_token)


def _spread(values: Sequence[float]) -> float:
    return (max(values) - min(values)) / statistics.median(values)
