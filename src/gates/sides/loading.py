"""Loads a job's sides, after estimating whether they fit."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gates.checkpoint import Model
from gates.engines.devices import free_bytes
from gates.engines.engine import Engine
from gates.engines.protocols import Backend
from gates.settings.policy import Policy
from gates.sides.job import Job
from gates.sides.side import Side

GIB = 2**30


class Engines(NamedTuple):
    baseline: Engine
    candidate: Engine


def load_engines(job: Job, lengths: Sequence[int], later: Sequence[Side] = ()) -> Engines:
    """Both sides, if they fit with a session of `lengths` each, and beside the sides to be loaded `later`."""
    require_memory([*job.sides, *later], lengths)
    return Engines(job.baseline.engine(), job.candidate.engine())


def require_memory(sides: Sequence[Side], lengths: Sequence[int]) -> None:
    groups: dict[tuple[Backend, Model, torch.device], list[Policy]] = defaultdict(list)
    for side in sides:
        groups[side.backend, side.model, side.device].append(side.policy)
    weights: Counter[torch.device] = Counter()
    caches: Counter[torch.device] = Counter()
    for (backend, model, device), policies in groups.items():
        footprint = backend.footprint(model, policies, device, lengths)
        weights[device] += footprint.weight_bytes
        caches[device] += footprint.cache_bytes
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
