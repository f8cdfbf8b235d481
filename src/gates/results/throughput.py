"""Speeds and memory in result.json."""

from typing import Literal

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


class Memory(TypedDict):
    weight_bytes_held: Bytes
    weight_bytes_read: Bytes
    """In one decode step."""
    peak_bytes: Bytes
    """This side's own: its weights, and what its generation allocates."""
    peak_measured: bool
    """False where the peak is computed as the weights and the KV cache, as on the CPU."""


class ThroughputCheck(Check):
    """It decides only where a limit is set. `timings` is empty where timing is switched off."""

    timings: list[Timing]
    speedup: Plotted | None
    """Decode at batch 1: the headline, and what `min_speedup` is held against."""
    baseline: Memory
    candidate: Memory
    min_speedup: float | None
    max_memory_bytes: int | None
    notes: list[str]
    """What the speeds do not say, to stand beside the table."""
