"""What a run knows of whatever runs a model: a backend builds a runner, and a runner gives records."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from gates.checkpoint import Model
from gates.formats.registry import HEAD_ONLY
from gates.results.server import ServerResult
from gates.settings.generation import GenerationSettings
from gates.settings.model import ModelSettings
from gates.settings.side import SideSettings

NOT_FINITE = -1
"""The sampler's token for a row whose logits hold a NaN or an infinity. Fed back, it reads as token 0."""
ABSENT = -1
"""In place of an id, where a server gave fewer logprobs at a step than at others, or none."""

Tokens = Sequence[Sequence[int]]
Advance = Callable[[int], None]
Tap = Callable[[str, int | None, Tensor], Tensor]
"""Called at each breakpoint with (op, layer, [rows, width] output). The pass goes on with what it returns.

`rope` holds the rotated queries, then the rotated keys. In prefill, `final_norm` and `logits` hold the
prompt's last row alone, and a prompt of several chunks passes the other breakpoints once for each chunk.
"""


class ByExpert(Protocol):
    """A tensor for each of a layer's experts. Engines that share those weights give the same object."""

    def __len__(self) -> int: ...

    def __getitem__(self, expert: int, /) -> Tensor: ...


Experts = dict[str, ByExpert]
"""A layer's experts, by the names of their tensors."""
See = Callable[[str, int | None, Tensor], object]
"""Called with what some values are, their layer, and the values."""


class Ability(Enum):
    """What not every runner can do. Each value completes "It needs a side that"."""

    LOGITS = "gives all its logits"
    SESSIONS = "runs in this process"
    PROBES = "holds each format at its own size"


class Step(NamedTuple):
    """On the engine's device, and valid until the session's next call: copy what must last longer."""

    logits: Tensor  # [rows, vocab] fp32
    tokens: Tensor  # [rows] int64: the argmax, the lowest id on a tie, or NOT_FINITE

    def copy(self, rows: int | None = None) -> "Step":
        """Of its first rows."""
        return Step(self.logits[:rows].clone(), self.tokens[:rows].clone())


class Scored(NamedTuple):
    """The logits that precede one token of some sequences."""

    step: int
    prompts: list[int]
    """The prompt of each row."""
    output: Step


class Top(NamedTuple):
    """Some tokens' log-probabilities at each step of one sequence, on the host."""

    ids: Tensor  # [steps, k] int64, distinct in a row, the likeliest first; ABSENT where there is none
    logprobs: Tensor  # [steps, k] fp32; -inf beside ABSENT


@dataclass
class Generated:
    tokens: list[int] = field(default_factory=list)
    finite: bool = True
    """False if the step after `tokens` had logits that were not finite."""
    top: Top | None = field(default=None, compare=False)
    """A row for each of `tokens`, from a runner without `Ability.LOGITS`."""


FP8_KERNEL = "cuda_fp8"
"""The `Placement.kernel` that multiplies FP8 inputs as they are. Any other only simulates a rounding."""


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
    activations: str = "bf16"
    """The scheme that its input is rounded by."""
    kv_cache: str | None = None
    """For `qkv`, the type of the cache that its keys and values go to."""
    held_on: str | None = None
    """The device that holds it, where the model is spread. From `cpu`, it goes to the GPU at each use."""


class Description(NamedTuple):
    """What really ran, for the result."""

    device_name: str
    placements: Sequence[Placement]
    notes: Sequence[str]
    server: ServerResult | None = None

    @property
    def dequantized(self) -> bool:
        return any(placement.dequantized for placement in self.placements)

    @property
    def rounds_inputs(self) -> bool:
        return any(placement.activations != "bf16" for placement in self.placements)

    @property
    def simulates_inputs(self) -> bool:
        """Some are rounded only to reproduce a scheme, so the speed says nothing about a server's."""
        heads = {name for name, head in HEAD_ONLY.items() if head.rounds_input}
        rounded = (each for each in self.placements if each.activations != "bf16" or each.format in heads)
        return any(each.kernel != FP8_KERNEL for each in rounded)


class Session(Protocol):
    """A KV cache with numbered slots, each of which holds one sequence. Dropping it frees its memory."""

    graph_replays: Counter[int]
    """By the number of rows, for checks that must know that a graph really ran."""

    def prefill(self, slot: int, tokens: Sequence[int], room: int, tap: Tap | None = None) -> Step:
        """Start a sequence in `slot`, in place of the last one, with room for `room` decode steps."""

    def prefill_many(self, slots: Sequence[int], prompts: Tokens, room: int, replay: bool = False) -> Step:
        """A row for each prompt, with the bits that `prefill` gives it.

        `replay` says that prompts of these lengths will come again, so that a graph of the pass pays.
        """
        steps = [self.prefill(*each, room).copy() for each in zip(slots, prompts, strict=True)]
        return Step(*map(torch.cat, zip(*steps, strict=True)))

    def decode(self, slots: Sequence[int], tokens: Tensor, tap: Tap | None = None) -> Step:
        """Append tokens[i] to the sequence in slots[i]. With the last call's slots, the host never waits."""

    def routes(self) -> Tensor:
        """[tokens, routed layers, chosen] int32: the last call's experts, for an engine with `routed`."""
        raise TypeError(f"{type(self).__name__} keeps no routes")


class Scorer(Protocol):
    """What a runner with `Ability.LOGITS` also is."""

    def score(self, prompts: Tokens, sequences: Tokens, batch_size: int) -> Iterator[Scored]:
        """The logits before each token of `sequences`, in an order that the arguments alone decide."""


class Runner(Protocol):
    """One side's model, ready to run."""

    def generate(
        self,
        prompts: Tokens,
        settings: GenerationSettings,
        end_tokens: Collection[int],
        on_progress: Advance | None = None,
    ) -> list[Generated]:
        """Greedily. `on_progress` is given each advance, of `len(prompts) × max_new_tokens` in all."""

    def score_top(
        self,
        prompts: Tokens,
        sequences: Tokens,
        batch_size: int,
        wanted: Sequence[Top],
        on_progress: Advance | None = None,
    ) -> list[Top]:
        """Before each token of `sequences`: its own likeliest tokens, and `wanted`'s where it is able."""

    def describe(self) -> Description: ...

    def finish(self) -> None:
        """Called after the last check. A server closes its connections, and writes its recording."""
        return None


class Footprint(NamedTuple):
    weight_bytes: int
    cache_bytes: int


class Backend(Protocol):
    """One kind of runner. The runners that one instance builds share the weights that they can."""

    name: str
    abilities: frozenset[Ability]
    """Those of its runners, known before any is built."""

    def open(self, settings: ModelSettings) -> Model:
        """Find or download the model and check it. No weight is read."""

    def footprint(
        self, model: Model, policies: Sequence[SideSettings], device: torch.device, lengths: Sequence[int]
    ) -> Footprint:
        """What runners with these policies hold together, with at most two sessions of `lengths`."""

    def build(self, model: Model, policy: SideSettings, device: torch.device) -> Runner: ...


@runtime_checkable
class Spreading(Protocol):
    """A backend whose models need not fit on one GPU."""

    def spread(
        self,
        loads: Mapping[Model, Sequence[SideSettings]],
        device: torch.device,
        rooms: Counter[torch.device],
    ) -> None:
        """Share out the weights of the runners that it will build on `device`, or raise `MemoryError`.

        `rooms` has the bytes that are free for them there, on other GPUs and on the host. What they take is
        subtracted.
        """
