"""Choosing, naming and measuring a device."""

import functools
import os
import platform
import re
import shutil
import statistics
import subprocess
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import psutil
import torch

from gates.common.errors import InputError

HOST = torch.device("cpu")
OLDEST_GPU = (8, 0)  # bf16 matrix instructions
_PCI_DEVICES, _NVIDIA = Path("/sys/bus/pci/devices"), "0x10de"
_DEVICE_FILES = Path("/dev")
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def resolve_device(name: str) -> torch.device:
    """The device for weights that run here. `auto` takes the CPU only if there is no GPU to take."""
    if name == "auto" and not torch.cuda.is_available():
        if problem := _unusable_gpu():
            raise InputError(f"{problem} Or set device=cpu.")
        return HOST
    if name == "cpu":
        return HOST
    match = re.fullmatch(r"auto|cuda(?::(\d+))?", name)
    if not match:
        raise InputError(f"'{name}' is not a device. Choose one of: auto, cuda, cuda:N, cpu.")
    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        problem = _unusable_gpu() or f"torch {torch.__version__} {cause}. Check the driver and torch's build."
        raise InputError(f"The device '{name}' was asked for. {problem} Or set device=cpu.")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise InputError(f"There is no device '{name}'. The last visible GPU is cuda:{count - 1}.")
    device = torch.device("cuda", index)
    if torch.version.hip or torch.cuda.get_device_capability(device) < OLDEST_GPU:
        raise InputError(
            f"The kernels need an NVIDIA GPU of sm_80 (Ampere) or later, and {describe_device(device)} "
            "is none. Use another GPU, or set device=cpu."
        )
    return device


def visible_gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _gpus_are_hidden() -> bool:
    """By a list that names no GPU, such as `-1` or Slurm's `NoDevFiles`, or by the container's runtime."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    return not re.match(r"\s*(\d|GPU-|MIG-)", listed) or os.environ.get("NVIDIA_VISIBLE_DEVICES") == "none"


def _unusable_gpu() -> str | None:
    """Why torch, which finds no GPU, cannot use this machine's, and the remedy. None if there is no GPU."""
    if _gpus_are_hidden():
        return None
    if not shutil.which("nvidia-smi"):
        if node := next(_DEVICE_FILES.glob("nvidia[0-9]*"), None):
            return f"This machine has a GPU ({node}) that torch can't use. Install NVIDIA's whole driver."
        return None
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    line = (answer.stdout + answer.stderr).strip().partition("\n")[0]
    if answer.returncode:
        vendors = {file.read_text().strip() for file in _PCI_DEVICES.glob("*/vendor")}
        if vendors and _NVIDIA not in vendors:  # an image with the driver, on a machine without a GPU
            return None
        return f"NVIDIA's driver reaches no GPU (nvidia-smi: {line.rstrip('.')}). Repair the driver."
    name, _, driver = line.rpartition(", ")
    cause = (
        f"is built for CUDA {torch.version.cuda} and can't use it with driver {driver}. "
        "Update the driver or install a torch for an older CUDA, and check CUDA_VISIBLE_DEVICES."
        if torch.version.cuda
        else "was built without CUDA. Install a CUDA build of torch."
    )
    return f"This machine has the GPU {name}, but torch {torch.__version__} {cause}"


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*:\s*(.+)$", info.read_text(), re.MULTILINE) if info.exists() else None
    threads = torch.get_num_threads()
    name = model[1] if model else platform.processor() or platform.machine()
    return f"CPU ({name}, {threads} thread{'s' if threads > 1 else ''})"


def activate(device: torch.device) -> AbstractContextManager[object]:
    """Kernels launch on the current GPU, whichever one their tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    free = psutil.virtual_memory().available
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        free = min(free, int(limit))
    return int(free + psutil.swap_memory().free)


@functools.cache
def read_bandwidth(device: torch.device) -> float:
    """Bytes a second, reading a buffer many times the size of any cache."""
    if device.type == "cuda":
        from gates.kernels.bandwidth import measure_read_bandwidth

        with activate(device):
            return measure_read_bandwidth(device)
    buffer = torch.ones(1 << 26)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        buffer.sum()
        seconds.append(time.perf_counter() - start)
    return buffer.nbytes / statistics.median(seconds)
