"""The throughput check: what the candidate buys, held against the limits where there are any."""

from collections.abc import Sequence

from gates.engines.engine import Engine
from gates.results.check import SIDES
from gates.results.throughput import Memory, ThroughputCheck, Timing, format_bytes, held_wider
from gates.settings.gate import ThroughputSettings

GIB = 2**30


def throughput_check(
    engines: Sequence[Engine], timings: list[Timing], memories: Sequence[Memory], settings: ThroughputSettings
) -> ThroughputCheck:
    dequantized = [name for name, engine in zip(SIDES, engines, strict=True) if engine.describe().dequantized]
    rounding = [name for name, engine in zip(SIDES, engines, strict=True) if engine.describe().rounds_inputs]
    if not dequantized and not rounding:
        timings = with_speedups(timings)
    baseline, candidate = memories
    speedup, fast, speed = judge_speed(timings, settings.min_speedup)
    most = None if settings.max_memory_gib is None else round(settings.max_memory_gib * GIB)
    small = most is None or candidate["peak_bytes"] <= most

    peak = "peak memory" if candidate["peak_measured"] else "estimated peak memory"
    size = f"{peak} is {candidate['peak_bytes'] / baseline['peak_bytes']:.0%} of the baseline's"
    if any(map(held_wider, memories)):
        share = format_bytes(candidate) / format_bytes(baseline)
        size = f"the weights in their formats take {share:.0%} of the baseline's"
    if most is not None:
        size = (
            f"{peak} is {candidate['peak_bytes'] / GIB:.3g} GiB, "
            f"{'within' if small else 'above'} the limit of {settings.max_memory_gib:g} GiB"
        )

    notes = []
    if dequantized:
        whose = " and the ".join(f"{name}'s" for name in dequantized)
        notes.append(f"The {whose} weights ran dequantized, so the speeds say nothing about their formats.")
    if rounding:
        whose = " and the ".join(f"{name}'s" for name in rounding)
        notes.append(
            f"The {whose} activations are rounded only to reproduce a server's arithmetic, "
            "so the speeds say nothing about that scheme."
        )
    if any(engine.device.type == "cpu" for engine in engines):
        notes.append("Speeds and memory on the CPU tell nothing about a GPU.")
    if len({engine.device for engine in engines}) > 1:
        notes.append("The sides ran on different devices, so the speeds compare those too.")
    return {
        "passed": fast and small,
        "decides": settings.min_speedup is not None or most is not None,
        "summary": f"{speed}; {size}.",
        "timings": timings,
        "speedup": speedup,
        "baseline": baseline,
        "candidate": candidate,
        "min_speedup": settings.min_speedup,
        "max_memory_bytes": most,
        "notes": notes,
    }


def judge_speed(timings: list[Timing], least: float | None) -> tuple[float | None, bool, str]:
    """The speed-up of decode at batch 1, whether it is enough, and both in words."""
    headline = (each["speedup"] for each in timings if (each["phase"], each["batch"]) == ("decode", 1))
    speedup = next((each for each in headline if each is not None), None)
    fast = least is None or (speedup is not None and speedup >= least)
    if speedup is not None:
        speed = f"Decode at batch 1 runs at {speedup:.2f}× the baseline's speed"
    else:
        speed = "No speed-up is claimed" if timings else "Not timed"
    if least is not None:
        speed += f", which {'meets' if fast else 'misses'} the limit of {least:g}×"
    return speedup, fast, speed


def with_speedups(timings: list[Timing]) -> list[Timing]:
    base = {(t["phase"], t["batch"]): t["tokens_per_second"] for t in timings if t["side"] == "baseline"}
    return [
        {**t, "speedup": t["tokens_per_second"] / base[t["phase"], t["batch"]]}
        if t["side"] == "candidate"
        else t
        for t in timings
    ]
