"""Shares this machine's GPUs among jobs that run at once: one job on each."""

import ctypes
import os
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
    """Each as CUDA_VISIBLE_DEVICES names it."""
    import torch

    count = torch.cuda.device_count()  # starts no CUDA context
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in chosen.split(",")][:count] if chosen else list(map(str, range(count)))


def local_devices(settings: Settings) -> list[str]:
    """What each side that runs on this machine asks for."""
    return [
        side.device or settings.device for side in (settings.baseline, settings.policy) if not side.remote
    ]


def wake_driver(settings: Settings) -> None:
    """Start NVIDIA's driver while torch is imported. That makes no context, and torch reports any fault."""

    def wake() -> None:
        with suppress(OSError):
            ctypes.CDLL("libcuda.so.1").cuInit(0)

    if set(local_devices(settings)) - {"cpu"}:
        threading.Thread(target=wake).start()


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
