"""What the checks, the trace and the benchmarks know of an engine."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

NOT_FINITE = -1
"""The sampler's token for a row whose logits hold a NaN or an infinity. Fed back, it reads as token 0."""

Tap = Callable[[str, int | None, Tensor], Tensor]
"""Called at each breakpoint with (op, layer, [rows, width] output). The pass goes on with what it returns.

`rope` holds the rotated queries, then the rotated keys. In prefill, `final_norm` and `logits` hold the
prompt's last row alone, and a prompt of several chunks passes the other breakpoints once for each chunk.
"""


class Step(NamedTuple):
    """On the engine's device, and valid until the session's next call: clone what must last longer."""

    logits: Tensor  # [rows, vocab] fp32
    tokens: Tensor  # [rows] int64: the argmax, the lowest id on a tie, or NOT_FINITE


@dataclass
class Placement:
    """How one matrix really runs in one phase."""

    role: str
    """One of the four roles, or `head`."""
    layer: int | None
    phase: str
    """`prefill` or `decode`."""
    requested: str
    """The format that the policy asks for in this phase."""
    format: str
    """The format it runs in. `note` gives the reason wherever this is not `requested`."""
    kernel: str
    bytes_read: int
    note: str | None = None
    dequantized: bool = False
    """It runs from a wider copy, so its speed says nothing about its format."""
    calls: int = 0
    """Passes through it so far. A graph's replays are not counted."""


@dataclass
class Activity:
    """What a session has done, for checks that must know that a path was really taken."""

    graph_replays: Counter[int] = field(default_factory=Counter)
    """By the number of rows."""


class Session(Protocol):
    """A KV cache with numbered slots, each of which holds one sequence. Dropping it frees its memory."""

    activity: Activity

    def prefill(self, slot: int, tokens: Sequence[int], room: int, tap: Tap | None = None) -> Step:
        """Start a sequence in `slot`, in place of the last one, with room for `room` decode steps."""

    def decode(self, slots: Sequence[int], tokens: Tensor, tap: Tap | None = None) -> Step:
        """Append tokens[i] to the sequence in slots[i]. With the last call's slots, the host never waits."""


class Engine(Protocol):
    """One policy applied to one model, on one device."""

    device: torch.device
    invariant: bool
    """It promises a row the same bits in any batch."""
    graphs: bool
    """Decode replays CUDA graphs, from the second step with a given number of rows."""
    placements: list[Placement]
    bytes_held: int
    """All weights, those shared with the other side included."""
    bytes_read: int
    """The weights that one decode step reads."""

    def cache_bytes_read(self, length: int) -> int:
        """The KV bytes that one decode step reads for a sequence of this length."""

    def open(self, lengths: Sequence[int]) -> Session:
        """One slot for each entry. Sequences, with their room, must fit `lengths` in some order."""
