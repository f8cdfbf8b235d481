"""How many prompts to run at once, where the batch changes no bit."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gates.engines.devices import free_bytes
from gates.engines.engine import Engine, slot_lengths
from gates.sides.job import Job

WIDTHS = {"cuda": (256, 192, 128, 96, 64, 32), "cpu": ()}
"""Widest first. Beyond these, and on the CPU, a step's time grows with its rows."""
# Both sides' logits in the graphs of several batches, and the comparison's temporaries in float64.
_LOGIT_BYTES = 128


def batch_width(job: Job, engines: Sequence[Engine]) -> int:
    invariant = all(engine.invariant for engine in engines)
    return widest_batch(job) if invariant else job.settings.generation.batch_size


def widest_batch(job: Job) -> int:
    """The widest that takes at most half of the free memory, and no less than `generation.batch_size`."""
    least = job.settings.generation.batch_size
    offered = min((WIDTHS[side.device.type] for side in job.sides), key=len)
    widths = (min(width, len(job.prompts)) for width in offered)
    return next((width for width in widths if width > least and _fits(job, width)), least)


def _fits(job: Job, width: int) -> bool:
    lengths = slot_lengths(job.prompt_tokens, replace(job.settings.generation, batch_size=width))
    needed = Counter({side.device: width * job.model.vocab_size * _LOGIT_BYTES for side in job.sides})
    for side in job.sides:
        needed[side.device] += side.backend.footprint(
            side.model, [side.policy], side.device, lengths
        ).cache_bytes
    return all(2 * size <= free_bytes(device) for device, size in needed.items())
