"""The rate at which a GPU reads its own memory: the ceiling for decode."""

import statistics
from itertools import pairwise

import torch

from gates.kernels.nvrtc import architecture, launch, load_kernel

THREADS = 256
LOADS = 8
BLOCK_BYTES = THREADS * LOADS * 16
LARGEST_BUFFER = 2 << 30  # 40 times an H100's L2


def measure_read_bandwidth(device: torch.device) -> float:
    """Bytes a second, on random data."""
    blocks = min(LARGEST_BUFFER, torch.cuda.mem_get_info(device)[0] // 4) // BLOCK_BYTES
    buffer = torch.empty(blocks * BLOCK_BYTES // 4, dtype=torch.int32, device=device)
    buffer.random_(generator=torch.Generator(device))
    kernel = load_kernel("read_all", ("bandwidth.cu",), (("LOADS", LOADS),), architecture(device))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for event in events:
        launch(kernel, blocks, THREADS, buffer, buffer)
        event.record()
    events[-1].synchronize()
    milliseconds = [start.elapsed_time(end) for start, end in pairwise(events[2:])]
    return buffer.nbytes / statistics.median(milliseconds) * 1000
