"""What a result was computed with: the code, the libraries and the machine."""

import os
import platform
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from gates.common import VERSION
from gates.common.hashing import code_fingerprint as code_fingerprint
from gates.engines.devices import describe_device

_LIBRARIES = ("torch", "transformers", "triton", "cuda-core", "numpy", "safetensors", "gguf")
_CUDA_LIBRARIES = ("nvidia-cublas", "nvidia-cuda-nvrtc")
# Variables by which the math libraries and the compilers are told to take another path.
_NUMERIC_VARIABLES = ("ATEN_", "CUBLAS", "DNNL_", "MKL_", "NVIDIA_TF32", "ONEDNN_", "TORCH_", "TRITON_")


def versions() -> dict[str, str]:
    return {"gates": VERSION, "python": platform.python_version(), **_library_versions()}


@cache
def _library_versions() -> dict[str, str]:
    found = {"cuda": torch.version.cuda} if torch.version.cuda else {}
    for name in (*_LIBRARIES, *_CUDA_LIBRARIES, *(f"{name}-cu12" for name in _CUDA_LIBRARIES)):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def machine(device: torch.device) -> dict[str, object]:
    """All about the hardware and its settings that can change a bit of a result."""
    found: dict[str, object] = {
        "device": describe_device(device),
        "matmul_precision": torch.get_float32_matmul_precision(),
        "environment": {k: v for k, v in os.environ.items() if k.startswith(_NUMERIC_VARIABLES)},
    }
    if device.type == "cuda":
        gpu, matmul = torch.cuda.get_device_properties(device), torch.backends.cuda.matmul
        found["gpu"] = [gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count]
        found["reduced_precision"] = bool(matmul.allow_bf16_reduced_precision_reduction)
    else:
        found["cpu"] = [_cpu_model(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
    return found


def _cpu_model() -> list[str]:
    """Virtual machines give one name to different processors, so the feature flags count too."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    keys = ("model", "cpu family", "flags", "CPU part", "Features")
    return [platform.machine(), platform.processor(), *sorted({x for x in lines if x.startswith(keys)})]
