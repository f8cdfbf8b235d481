"""Loads a job's sides, after estimating whether they fit."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gates.checkpoint import Model
from gates.common.errors import InputError
from gates.engines.devices import HOST, free_bytes, visible_gpus
from gates.engines.engine import Engine
from gates.engines.protocols import Backend, Spreading
from gates.settings.side import SideSettings
from gates.sides.job import Job
from gates.sides.side import Side

GIB = 2**30
_USABLE = 0.9
"""Of a device's free memory, for a model that can be spread. The rest is for activations."""

_Loads = dict[Model, list[SideSettings]]


class Engines(NamedTuple):
    baseline: Engine
    candidate: Engine


def load_engines(job: Job, lengths: Sequence[int], later: Sequence[Side] = ()) -> Engines:
    """Both sides, if they fit with a session of `lengths` each, and beside the sides to be loaded `later`."""
    require_memory(job, [*job.sides, *later], lengths)
    return Engines(job.baseline.engine(), job.candidate.engine())


def require_memory(job: Job, sides: Sequence[Side], lengths: Sequence[int]) -> None:
    """A backend that can spread its models is told to, where they overfill a GPU or the user's limit."""
    loads: dict[tuple[Backend, torch.device], _Loads] = defaultdict(lambda: defaultdict(list))
    for side in sides:
        loads[side.backend, side.device][side.model].append(side.policy)
    weights: Counter[torch.device] = Counter()
    caches: Counter[torch.device] = Counter()
    movable: Counter[torch.device] = Counter()
    for (backend, device), models in loads.items():
        for model, policies in models.items():
            footprint = backend.footprint(model, policies, device, lengths)
            can_move = isinstance(backend, Spreading) and device != HOST
            (movable if can_move else weights)[device] += footprint.weight_bytes
            caches[device] += footprint.cache_bytes
    free = {device: free_bytes(device) for device in caches}
    for device in free:
        if weights[device] + caches[device] > free[device]:
            raise _too_large(device, weights[device], movable[device], caches[device], free[device])

    limit = job.settings.model.max_memory_gib
    if limit is not None and not movable:
        raise InputError("model.max_memory_gib limits a GPU's share, and no side runs on one. Remove it.")

    def room(device: torch.device) -> int:
        # Which layers' caches a further GPU gets is not known yet.
        cache = caches[device] if device in free or device == HOST else max(caches.values())
        size = round(_USABLE * free_bytes(device)) - weights[device] - cache
        return size if limit is None or device == HOST else min(size, round(limit * GIB))

    if crowded := [device for device in movable if movable[device] > room(device)]:
        spare = [*(gpu for gpu in visible_gpus() if gpu not in free), HOST]
        rooms = {device: room(device) for device in (*crowded, *spare)}
        for (backend, device), models in loads.items():
            if device in crowded and isinstance(backend, Spreading):
                ours = Counter({each: rooms[each] for each in (device, *spare)})
                backend.spread(models, device, ours)
                rooms |= ours


def _too_large(device: torch.device, weights: int, movable: int, caches: int, free: int) -> MemoryError:
    remedy = (
        "Lower generation.batch_size or generation.max_new_tokens"
        if weights < free
        else "Use a smaller model, or put one side on another device with policy.device"
    )
    return MemoryError(
        f"This run needs about {(weights + movable) / GIB:.1f} GiB for weights and {caches / GIB:.1f} GiB "
        f"for KV caches on {device}, which has {free / GIB:.1f} GiB free. {remedy}."
    )
