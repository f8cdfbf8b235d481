"""A runner in this process, which generates and scores through sessions that a caller may also drive."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from gates.engines import driving
from gates.engines.devices import describe_device
from gates.engines.protocols import Advance, Description, Generated, Placement, Scored, Session, Tap, Tokens
from gates.settings.generation import GenerationSettings


class Engine(ABC):
    """One policy applied to one model, on one device. It has `Ability.SESSIONS`."""

    device: torch.device
    invariant: bool = False
    """It promises a row the same bits in any batch."""
    graphs: bool = False
    """Decode replays CUDA graphs, from the second step with a given number of rows."""
    chunk: int | None = None
    """The most tokens that prefill reads in one pass. None is the whole prompt."""
    breakpoints: frozenset[tuple[str, int | None]] | None = None
    """The (op, layer) at which it calls a tap. None is all of them."""
    placements: list[Placement]
    notes: Sequence[str] = ()
    bytes_held: int
    """All weights, those shared with the other side included."""
    bytes_read: int
    """The weights that one decode step reads."""

    @abstractmethod
    def cache_bytes_read(self, length: int) -> int:
        """The KV bytes that one decode step reads for a sequence of this length."""

    @abstractmethod
    def open(self, lengths: Sequence[int], chunk: int | None = None) -> Session:
        """One slot for each entry. Sequences, with their room, must fit `lengths` in some order.

        `chunk` replaces the engine's own, where it has one.
        """

    def generate(
        self,
        prompts: Tokens,
        settings: GenerationSettings,
        end_tokens: Collection[int],
        on_progress: Advance | None = None,
    ) -> list[Generated]:
        return driving.generate(self.open, self.device, prompts, settings, end_tokens, on_progress)

    def score(self, prompts: Tokens, sequences: Tokens, batch_size: int) -> Iterator[Scored]:
        return driving.teacher_force(self.open, self.device, prompts, sequences, batch_size)

    def describe(self) -> Description:
        return Description(describe_device(self.device), self.placements, self.notes)


class ProbedEngine(Engine):
    """An engine with `Ability.PROBES`: what a search needs to weigh one matrix against another."""

    @abstractmethod
    def values(self, role: str, layer: int) -> Tensor:
        """[out, in] bf16: the weights that decode multiplies by."""

    @abstractmethod
    def read(self, tokens: Sequence[int], count: int, tap: Tap) -> Tensor:
        """[count, vocab]: the logits after each of the last `count` tokens, from one prefill."""
