"""One side's peak memory, as if the other side were not loaded."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from gates.engines.engine import Engine
from gates.results.throughput import Memory


def warm_up(engine: Engine) -> None:
    """cuBLAS keeps the workspaces of its first call, which would count against the first side alone."""
    if engine.device.type == "cuda":
        engine.open([2]).prefill(0, [0, 0], 0)


@contextmanager
def measuring_peak(engine: Engine, lengths: Sequence[int]) -> Iterator[Memory]:
    """The peak is complete when the block ends. The CPU has no counter, so there it is computed."""
    memory: Memory = {
        "weight_bytes_held": engine.bytes_held,
        "weight_bytes_in_format": engine.format_bytes,
        "weight_bytes_read": engine.bytes_read,
        "peak_bytes": engine.bytes_held + engine.cache_bytes_read(1) * sum(lengths),
        "peak_measured": engine.device.type == "cuda",
    }
    if not memory["peak_measured"]:
        yield memory
        return
    gc.freeze()  # older garbage that was freed inside the block would hide as much of the peak
    try:
        torch.cuda.reset_peak_memory_stats(engine.device)
        before = torch.cuda.memory_allocated(engine.device)
        yield memory
    finally:
        gc.unfreeze()
    memory["peak_bytes"] = engine.bytes_held + torch.cuda.max_memory_allocated(engine.device) - before
