"""Builds engines, which share the weights that they can, after estimating whether they fit."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from gates.checkpoint import Checkpoint, Model
from gates.common.progress import progress
from gates.engines.native import memory
from gates.engines.native.engine import NativeEngine
from gates.engines.native.weights import WeightStore
from gates.engines.protocols import Engine
from gates.settings.policy import Policy

GIB = 2**30
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Loader:
    def __init__(self) -> None:
        self._stores: dict[tuple[Checkpoint, torch.device], WeightStore] = {}

    def engine(self, model: Model, policy: Policy, device: torch.device, label: str) -> Engine:
        with progress(f"Loading the {label}"):
            if not isinstance(model, Checkpoint):
                from gates.engines.transformers.engine import TransformersEngine

                return TransformersEngine(model, policy, device)
            if (model, device) not in self._stores:
                self._stores[model, device] = WeightStore(model, device)
            return NativeEngine(self._stores[model, device], policy)

    def require_memory(
        self, engines: Sequence[tuple[Model, Policy, torch.device]], lengths: Sequence[int]
    ) -> None:
        """Raise `MemoryError` unless these engines fit, with at most two sessions of `lengths` a model."""
        groups: dict[tuple[Model, torch.device], list[Policy]] = defaultdict(list)
        for model, policy, device in engines:
            groups[model, device].append(policy)
        weights: Counter[torch.device] = Counter()
        caches: Counter[torch.device] = Counter()
        for (model, device), policies in groups.items():
            weights[device] += _weight_bytes(model, policies, device)
            if isinstance(model, Checkpoint):
                caches[device] += min(len(policies), 2) * memory.cache_bytes(model.spec, lengths)
        for device in weights:
            if weights[device] + caches[device] > (free := free_bytes(device)):
                remedy = (
                    "Lower generation.batch_size or generation.max_new_tokens"
                    if weights[device] < free
                    else "Use a smaller model, or put one side on another device with policy.device"
                )
                raise MemoryError(
                    f"This run needs about {weights[device] / GIB:.1f} GiB for weights and "
                    f"{caches[device] / GIB:.1f} GiB for KV caches on {device}, which has "
                    f"{free / GIB:.1f} GiB free. {remedy}."
                )


def _weight_bytes(model: Model, policies: Sequence[Policy], device: torch.device) -> int:
    if isinstance(model, Checkpoint):
        return memory.weight_bytes(model.spec, policies, device, model.stored_bits)
    from gates.engines.transformers.engine import weight_bytes

    return weight_bytes(model, policies)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    free = psutil.virtual_memory().available
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        free = min(free, int(limit))
    return int(free + psutil.swap_memory().free)
