"""What fits in memory: loads a job's sides if they do, and finds the widest batch that does."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch

from gates.checkpoint import Model
from gates.common.errors import InputError
from gates.common.text import GIB
from gates.engines.devices import HOST, free_bytes, visible_gpus
from gates.engines.engine import Engine, all_invariant
from gates.engines.protocols import Backend, Runner, Spreading
from gates.settings.side import SideSettings
from gates.sides.job import Job
from gates.sides.side import Side
from gates.sides.workload import Workload

_USABLE = 0.9
"""Of a device's free memory, for a model that can be spread. The rest is for activations."""
WIDTHS = {"cuda": (256, 192, 128, 96, 64, 32), "cpu": ()}
"""The batch sizes to try, widest first. Beyond these, and on the CPU, a step's time grows with its rows."""
# Both sides' logits in the graphs of several batches, and the comparison's temporaries in float64.
_LOGIT_BYTES = 128

_Loads = dict[Model, list[SideSettings]]


class Engines(NamedTuple):
    baseline: Engine
    candidate: Engine


def load_runners(job: Job, lengths: Sequence[int], later: Sequence[Side] = ()) -> list[Runner]:
    """The job's sides, if they fit with a session of `lengths` each, beside those to be loaded `later`."""
    # Servers come first, so that a wrong URL costs no loading.
    servers = {side.name: side.load() for side in job.sides if side.policy.remote}
    local = [side for side in job.sides if not side.policy.remote]
    _require_memory([*local, *later], lengths, job.settings.model.max_memory_gib)
    return [servers.get(side.name) or side.load() for side in job.sides]


def load_engines(job: Job, lengths: Sequence[int], later: Sequence[Side] = ()) -> Engines:
    """`load_runners`, for sides that run in this process."""
    return Engines(*cast(list[Engine], load_runners(job, lengths, later)))


def batch_width(job: Job, runners: Sequence[Runner]) -> int:
    """How many prompts to run at once. It exceeds the user's batch size only where that changes no bit."""
    return (
        widest_batch(job.sides, job.workload)
        if all_invariant(runners)
        else job.settings.generation.batch_size
    )


def widest_batch(sides: Sequence[Side], workload: Workload) -> int:
    """The widest that takes at most half of the free memory, and no less than `generation.batch_size`."""
    least = workload.settings.batch_size
    offered = min((WIDTHS[side.device.type] for side in sides), key=len)
    widths = (min(width, len(workload.prompts)) for width in offered)
    return next(
        (width for width in widths if width > least and _fits(sides, workload.at_batch(width))), least
    )


def _fits(sides: Sequence[Side], workload: Workload) -> bool:
    logits = workload.settings.batch_size * sides[0].model.vocab_size * _LOGIT_BYTES
    needed = Counter({side.device: logits for side in sides})
    for side in sides:
        footprint = side.backend.footprint(side.model, [side.policy], side.device, workload.slot_lengths)
        needed[side.device] += footprint.cache_bytes
    return all(2 * size <= free_bytes(device) for device, size in needed.items())


def _require_memory(sides: Sequence[Side], lengths: Sequence[int], limit: float | None) -> None:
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
