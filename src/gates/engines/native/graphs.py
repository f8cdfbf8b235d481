"""Capturing CUDA graphs."""

import functools
import gc
from collections.abc import Callable
from typing import TypeVar

import torch

Output = TypeVar("Output")


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


class GraphPool:
    """Graphs that share their scratch memory. Replaying one may overwrite the outputs of another."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _capture_stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(self._stream):  # so that cuBLAS makes its workspace outside any graph
            ones = torch.ones(16, 16, dtype=torch.bfloat16, device=device)
            torch.mm(ones, ones, out_dtype=torch.float32)

    def capture(self, work: Callable[[], Output]) -> tuple[torch.cuda.CUDAGraph, Output]:
        """Record `work` without running it. `torch.cuda.graph` would also wait, and drop caches."""
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # freeing an old graph in the middle of a capture would void it
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    return graph, work()
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
