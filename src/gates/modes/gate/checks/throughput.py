"""The throughput check: what the candidate buys, held against the limits where there are any."""

from collections.abc import Sequence
from typing import cast

from gates.common.errors import InputError
from gates.common.progress import progress
from gates.common.text import GIB
from gates.modes.gate.checks.spec import CheckSpec, Need, Outcome
from gates.modes.gate.observations import Observations
from gates.modes.gate.timing import Timed, engine_schedule, time_sides
from gates.results.check import SIDES
from gates.results.throughput import (
    Memory,
    NoMemory,
    ThroughputCheck,
    Timing,
    format_bytes,
    headline_timings,
    held_wider,
)
from gates.sides.job import Job

_UNSEEN: NoMemory = {
    "weight_bytes_held": None,
    "weight_bytes_read": None,
    "peak_bytes": None,
    "peak_measured": False,
}


def judge_throughput(seen: Observations, decides: bool) -> Outcome:
    settings = seen.gate.throughput
    most = None if settings.max_memory_gib is None else round(settings.max_memory_gib * GIB)
    memories: Sequence[Memory | NoMemory]
    if seen.job.served:
        from gates.modes.gate.server_timing import time_servers

        timed = time_servers(seen.records, settings, seen.job.workload, seen.job.model.context)
        memories, small, size = [_UNSEEN.copy() for _ in SIDES], True, "a server's memory is not measured"
    else:
        timed = _time_engines(seen)
        memories = measured = [cast(Memory, record.memory) for record in seen.records]
        small, size = _judge_memory(measured[0], measured[1], settings.max_memory_gib)
    timings = _with_speedups(timed.timings) if timed.comparable else timed.timings
    speedup, fast, speed = _judge_speed(timings, settings.min_speedup)
    check: ThroughputCheck = {
        "passed": fast and small,
        "decides": settings.min_speedup is not None or most is not None,
        "summary": f"{speed}; {size}.",
        "timings": timings,
        "speedup": speedup,
        "baseline": memories[0],
        "candidate": memories[1],
        "min_speedup": settings.min_speedup,
        "max_memory_bytes": most,
        "notes": timed.notes,
    }
    return Outcome(check)


def _time_engines(seen: Observations) -> Timed:
    engines, settings, timings = [record.engine for record in seen.records], seen.gate.throughput, []
    sides = {f"{name}'s": engine.describe() for name, engine in zip(SIDES, engines, strict=True)}
    dequantized = " and the ".join(name for name, each in sides.items() if each.dequantized)
    simulated = " and the ".join(name for name, each in sides.items() if each.simulates_inputs)
    if settings.enabled and not simulated:
        graphs = all(engine.graphs for engine in engines)
        schedule = engine_schedule(settings, seen.job.workload, seen.job.sides, graphs)
        with progress("Timing", schedule.rounds) as advance:
            timings = time_sides(engines, seen.job.usual_tokens, schedule, advance)
    notes = []
    if simulated:
        notes.append(
            f"The {simulated} activations are rounded only to reproduce a server's arithmetic, "
            "so nothing was timed. For the speed of that scheme, gate its server."
        )
    elif dequantized:
        notes.append(
            f"The {dequantized} weights ran dequantized, so the speeds say nothing about their formats."
        )
    if any(engine.device.type == "cpu" for engine in engines):
        notes.append("Speeds and memory on the CPU tell nothing about a GPU.")
    if len({engine.device for engine in engines}) > 1:
        notes.append("The sides ran on different devices, so the speeds compare those too.")
    return Timed(timings, not dequantized, notes)


def _judge_memory(baseline: Memory, candidate: Memory, most_gib: float | None) -> tuple[bool, str]:
    """Whether the candidate's peak is within the limit, and its size in words."""
    peak = "peak memory" if candidate["peak_measured"] else "estimated peak memory"
    if most_gib is not None:
        small = candidate["peak_bytes"] <= round(most_gib * GIB)
        side = "within" if small else "above"
        return (
            small,
            f"{peak} is {candidate['peak_bytes'] / GIB:.3g} GiB, {side} the limit of {most_gib:g} GiB",
        )
    if held_wider(baseline) or held_wider(candidate):
        share = format_bytes(candidate) / format_bytes(baseline)
        return True, f"the weights in their formats take {share:.0%} of the baseline's"
    return True, f"{peak} is {candidate['peak_bytes'] / baseline['peak_bytes']:.0%} of the baseline's"


def _judge_speed(timings: list[Timing], least: float | None) -> tuple[float | None, bool, str]:
    """The speed-up of decode at batch 1, whether it is enough, and both in words."""
    headline = headline_timings(timings).get("candidate")
    speedup = headline["speedup"] if headline else None
    fast = least is None or (speedup is not None and speedup >= least)
    if speedup is not None:
        speed = f"Decode at batch 1 runs at {speedup:.2f}× the baseline's speed"
    else:
        speed = "No speed-up is claimed" if timings else "Not timed"
    if least is not None:
        speed += f", which {'meets' if fast else 'misses'} the limit of {least:g}×"
    return speedup, fast, speed


def _with_speedups(timings: list[Timing]) -> list[Timing]:
    base = {(t["phase"], t["batch"]): t["tokens_per_second"] for t in timings if t["side"] == "baseline"}
    return [
        {**t, "speedup": t["tokens_per_second"] / base[t["phase"], t["batch"]]}
        if t["side"] == "candidate"
        else t
        for t in timings
    ]


def _require(job: Job) -> None:
    settings = job.settings.gate.throughput
    if job.served and settings.max_memory_gib is not None:
        raise InputError(
            "gate.throughput.max_memory_gib cannot be measured in a run with a server. Remove it."
        )
    running = all(side.policy.server.url for side in job.sides)
    if job.served and settings.min_speedup is not None and not running:
        raise InputError(
            "gate.throughput.min_speedup compares a server only with another running server. "
            "Set both baseline.server.url and policy.server.url, or remove the limit."
        )


CHECK = CheckSpec(
    "throughput",
    judge_throughput,
    Need.RUNNERS,
    require=_require,
    placeholder={"timings": [], "speedup": None, "notes": []},
)
