"""Speeds and memory in result.json."""

from collections.abc import Sequence
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from gates.results.check import Bytes, Check, Plotted, SideName


class Timing(TypedDict):
    """One side in one phase at one batch size: a row of throughput.csv."""

    side: SideName
    phase: Literal["prefill", "decode"]
    batch: int
    context: int
    """Tokens in each row's prompt."""
    repeats: int
    tokens_per_second: float
    """The median over the repeats, all rows together."""
    spread: float
    """(fastest - slowest) / median."""
    speedup: float | None
    """Over the baseline. None on the baseline's rows, and where no speed-up is claimed."""
    bandwidth_share: float | None
    """Decode only: the weight and KV bytes read in a second, over the device's measured bandwidth."""


class ServedTiming(Timing):
    latency_seconds: float
    """A request's median wait: for its first token in prefill, and for each later one in decode."""
    latency_spread: float
    """Over the repeats, as `spread`."""
    acceptance: NotRequired[float]
    """In decode with speculation, the share of the drafted tokens that were accepted."""


class Memory(TypedDict):
    weight_bytes_held: Bytes
    weight_bytes_in_format: NotRequired[Bytes]
    """What the weights take in their formats: less than is held where they run dequantized."""
    weight_bytes_read: Bytes
    """In one decode step."""
    peak_bytes: Bytes
    """This side's own: its weights, and what its generation allocates."""
    peak_measured: bool
    """False where the peak is computed as the weights and the KV cache, as on the CPU."""


class NoMemory(TypedDict):
    """Of both sides in a run with a server, whose memory cannot be seen."""

    weight_bytes_held: None
    weight_bytes_read: None
    peak_bytes: None
    peak_measured: Literal[False]


class ThroughputCheck(Check):
    """It decides only where a limit is set. `timings` is empty where timing is switched off."""

    timings: list[ServedTiming | Timing]
    speedup: Plotted | None
    """Decode at batch 1: the headline, and what `min_speedup` is held against."""
    baseline: Memory | NoMemory
    candidate: Memory | NoMemory
    min_speedup: float | None
    max_memory_bytes: int | None
    notes: list[str]
    """What the speeds do not say, to stand beside the table."""


def headline_timings(timings: Sequence[Timing]) -> dict[SideName, Timing]:
    """Decode at batch 1, for each side that was timed."""
    return {each["side"]: each for each in timings if (each["phase"], each["batch"]) == ("decode", 1)}


def format_bytes(memory: Memory) -> int:
    return memory.get("weight_bytes_in_format", memory["weight_bytes_held"])


def held_wider(memory: Memory) -> bool:
    """What it holds and reads then says nothing about its formats."""
    return format_bytes(memory) != memory["weight_bytes_held"]
