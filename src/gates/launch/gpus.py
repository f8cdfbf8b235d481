"""This machine's GPUs: starting the driver, giving each job one, and freeing it afterwards."""

import ctypes
import gc
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from gates.settings.run import Settings

POLL_SECONDS = 0.5


def visible_gpus() -> list[str]:
    """The names of this process's GPUs, as CUDA_VISIBLE_DEVICES takes them."""
    import torch

    count = torch.cuda.device_count()  # starts no CUDA context
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in chosen.split(",")][:count] if chosen else list(map(str, range(count)))


def local_devices(settings: Settings) -> list[str]:
    """The `device` setting of each side that runs on this machine."""
    return [side.device or settings.device for side in settings.all_sides if not side.remote]


def wake_driver(settings: Settings) -> None:
    """Start NVIDIA's driver while torch is imported. That makes no context, and torch reports any fault."""

    def wake() -> None:
        with suppress(OSError):
            ctypes.CDLL("libcuda.so.1").cuInit(0)

    if set(local_devices(settings)) - {"cpu"}:
        threading.Thread(target=wake).start()


def free_gpus() -> bool:
    """Give back what a job held, and start the peaks anew. False if the job left CUDA unusable."""
    gc.collect()
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return True
    try:
        # Asking an unused device for more than its statistics would start a context on it.
        for device in range(torch.cuda.device_count()):
            if torch.cuda.max_memory_reserved(device):
                torch.cuda.synchronize(device)
                torch._C._cuda_clearCublasWorkspaces()  # one for each stream that a graph was captured on
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats(device)
    except RuntimeError:
        return False
    return True


@dataclass(frozen=True)
class GpuPool:
    gpus: list[str]
    lock_folder: Path

    @contextmanager
    def lease(self, settings: Settings) -> Iterator[str]:
        """Wait for what the job needs, and give its CUDA_VISIBLE_DEVICES."""
        devices = set(local_devices(settings))
        with ExitStack() as held:
            if devices <= {"cpu"} or not self.gpus:
                yield ""
            elif devices <= {"auto", "cuda", "cpu"}:
                yield self.gpus[self._take_any(held)]
            else:
                # An index counts among all the GPUs, so the job sees all, and holds those that it names.
                for index in range(len(self.gpus)):
                    if f"cuda:{index}" in devices or (index == 0 and devices & {"auto", "cuda"}):
                        held.enter_context(self._lock(index))
                yield ",".join(self.gpus)

    def _take_any(self, held: ExitStack) -> int:
        while True:
            for index in range(len(self.gpus)):
                try:
                    held.enter_context(self._lock(index).acquire(blocking=False))
                except Timeout:
                    continue
                return index
            time.sleep(POLL_SECONDS)

    def _lock(self, index: int) -> FileLock:
        return FileLock(self.lock_folder / f"gpu{index}.lock")
