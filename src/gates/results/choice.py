"""Which of a sweep's candidates to ship: the jobs that can be compared, and the best of them."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from gates.results.result import Result, quality_of, throughput_of
from gates.results.throughput import Memory, format_bytes, headline_timings


class Figure(NamedTuple):
    """A measured value, and the range that its noise leaves open."""

    value: float
    low: float
    high: float

    def overlaps(self, other: "Figure") -> bool:
        return self.low <= other.high and other.low <= self.high


class Candidate(NamedTuple):
    job: int
    promoted: bool
    size: int | None
    kl: Figure | None
    speedup: Figure | None


def comparable_groups(results: Sequence[Result]) -> list[list[Candidate]]:
    """The gate runs that reached a verdict, in groups with the same baseline and prompts."""
    groups: dict[str, list[Candidate]] = {}
    for job, result in enumerate(results):
        if result["mode"] == "gate" and (throughput_of(result) or quality_of(result)):
            figures = weight_bytes(result), _kl(result), _speedup(result)
            groups.setdefault(_ground(result), []).append(
                Candidate(job, result["verdict"] == "promote", *figures)
            )
    return list(groups.values())


def smallest(group: Sequence[Candidate]) -> Candidate | None:
    """Of equal sizes, the one with the least KL."""
    sized = [each for each in group if each.promoted and each.size is not None]
    return min(sized, key=lambda each: (each.size, each.kl.value if each.kl else 0), default=None)


def fastest(group: Sequence[Candidate]) -> Candidate | None:
    timed = [each for each in group if each.promoted and each.speedup]
    return max(timed, key=lambda each: cast(Figure, each.speedup).value, default=None)


def best_jobs(results: Sequence[Result]) -> dict[str, int | None]:
    """`best` in sweep.json. No job is the best of jobs that cannot be compared."""
    groups = comparable_groups(results)
    group = groups[0] if len(groups) == 1 else []
    found = {"smallest": smallest(group), "fastest": fastest(group)}
    return {name: each.job if each else None for name, each in found.items()}


def front(candidates: Sequence[Candidate], cost: Callable[[Candidate], float]) -> list[Candidate]:
    """Those that no other beats in both `cost` and KL, cheapest first. Each must have a KL."""
    kept: list[Candidate] = []
    for each in sorted(candidates, key=lambda each: (cost(each), each.kl)):
        if not kept or cast(Figure, each.kl).value < cast(Figure, kept[-1].kl).value:
            kept.append(each)
    return kept


def weight_bytes(result: Result) -> int | None:
    """The candidate's weights in their formats. None where they were not loaded here."""
    memory = throughput["candidate"] if (throughput := throughput_of(result)) else None
    return format_bytes(cast(Memory, memory)) if memory else None


def _ground(result: Result) -> str:
    """What a job's figures are relative to."""
    config, baseline = result["config"], result["baseline"]
    generation = config["generation"] if isinstance(config.get("generation"), dict) else {}
    # A public result has no hash of its prompts, so their settings and the commit stand in for it.
    unhashed = [config.get("prompts"), len(result["prompts"]), result.get("commit")]
    return json.dumps(
        [
            [baseline.get(key) for key in ("fingerprint", "device_name", "placements")],
            result.get("fingerprints", {}).get("prompts", unhashed),
            [generation.get(key) for key in ("max_new_tokens", "stop_at_eos")],
        ],
        sort_keys=True,
    )


def _kl(result: Result) -> Figure | None:
    quality = quality_of(result)
    if not quality or (mean := quality["mean_kl"]) is None:
        return None
    ends = next((each.get("interval") for each in quality["metrics"] if each["name"] == "mean_kl"), None)
    return Figure(mean, *(ends or (mean, mean)))


def _speedup(result: Result) -> Figure | None:
    """Of decode at batch 1. The CPU multiplies an fp32 copy of any format, so its speeds rank nothing."""
    throughput = throughput_of(result)
    if not throughput or (ratio := throughput["speedup"]) is None or result["candidate"]["device"] == "cpu":
        return None
    noise = ratio * sum(each["spread"] for each in headline_timings(throughput["timings"]).values()) / 2
    return Figure(ratio, ratio - noise, ratio + noise)
