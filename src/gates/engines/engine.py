"""A runner in this process, which generates and scores through sessions that a caller may also drive."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gates.engines.devices import describe_device
from gates.engines.generation import Watch, generate_in, tops_of
from gates.engines.protocols import (
    Advance,
    Description,
    Experts,
    Generated,
    Placement,
    Runner,
    Scored,
    See,
    Session,
    Tap,
    Tokens,
    Top,
)
from gates.settings.generation import GenerationSettings
from gates.settings.policy import EXPERT_ROLES

# Rows leave a forced batch in groups of this many, since each new number of rows costs a CUDA graph.
_ROW_GROUP = 8

Wrap = Callable[[Session], Session]
"""Gives a session to use in place of the engine's own."""


class Routed(NamedTuple):
    layers: Sequence[int]
    chosen: int
    """The experts that a token takes in each."""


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
    routed: Routed | None = None
    """Where it has experts, and its sessions know which of them each token took."""
    placements: list[Placement]
    notes: Sequence[str] = ()
    bytes_held: int
    """All weights, those shared with the other side included."""
    bytes_read: int
    """The weights that one decode step reads for one row."""

    @property
    def format_bytes(self) -> int:
        """What the weights take in their formats, which is less than is held where they run dequantized."""
        return self.bytes_held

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
        watch: Watch | None = None,
    ) -> list[Generated]:
        """A slot is refilled when its sequence ends."""
        if not prompts:
            return []
        session = self.open(slot_lengths(prompts, settings))
        return generate_in(session, self.device, prompts, settings, end_tokens, on_progress, watch)

    def score(
        self, prompts: Tokens, sequences: Tokens, batch_size: int, through: Wrap | None = None
    ) -> Iterator[Scored]:
        """Teacher forcing, through decode. The last token of each is never fed."""
        return (scored for scored, _ in self._forced(prompts, sequences, batch_size, through))

    def _forced(
        self, prompts: Tokens, sequences: Tokens, batch_size: int, through: Wrap | None = None
    ) -> Iterator[tuple[Scored, Session]]:
        order = sorted((i for i, each in enumerate(sequences) if each), key=lambda i: -len(sequences[i]))
        batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
        if not batches:
            return
        lengths = [len(prompts[i]) + len(sequences[batch[0]]) - 1 for batch in batches for i in batch]
        session = self.open(sorted(lengths, reverse=True)[:batch_size])
        session = through(session) if through else session
        for batch in batches:
            steps = len(sequences[batch[0]])
            padded = torch.tensor([[*sequences[i], *[0] * (steps - len(sequences[i]))] for i in batch])
            slots = list(range(len(batch)))
            # Copies, since two engines that wrote into one buffer would always agree.
            first = session.prefill_many(slots, [prompts[i] for i in batch], steps - 1).copy()
            yield Scored(0, batch, first), session
            # The other side may have chosen a row of padding that this one lacks.
            fed = (
                padded.where(padded < first.logits.shape[1], 0).T.contiguous().to(self.device)
            )  # [steps, rows]
            for step in range(1, steps):
                live = [i for i in batch if len(sequences[i]) > step]
                rows = min(len(batch), len(live) + -len(live) % _ROW_GROUP)
                output = session.decode(slots[:rows], fed[step - 1, :rows])
                yield Scored(step, live, output.copy(len(live))), session

    def score_top(
        self,
        prompts: Tokens,
        sequences: Tokens,
        batch_size: int,
        wanted: Sequence[Top],
        on_progress: Advance | None = None,
    ) -> list[Top]:
        return tops_of(self.score(prompts, sequences, batch_size), wanted, on_progress)

    @abstractmethod
    def token_rows(self) -> Iterator[Tensor]:
        """[vocab, hidden] on the host, as the checkpoint stores them: the embedding, and then the head."""

    def experts(self) -> dict[int, Experts]:
        """By layer, as decode has them."""
        return {}

    def routes(self, prompts: Tokens, sequences: Tokens, batch_size: int) -> list[Tensor] | None:
        """The experts that `score` takes for each token that it reads. None without `routed`.

        For each prompt: [len(prompt) + len(sequence) - 1, routed layers, chosen], on the host.
        """
        if self.routed is None:
            return None
        empty = torch.empty(0, len(self.routed.layers), self.routed.chosen, dtype=torch.int32)
        found = [[empty] for _ in prompts]
        for scored, session in self._forced(prompts, sequences, batch_size):
            sizes = [1 if scored.step else len(prompts[prompt]) for prompt in scored.prompts]
            routes = session.routes()[: sum(sizes)].cpu().split(sizes)
            for prompt, rows in zip(scored.prompts, routes, strict=True):
                found[prompt].append(rows)
        return list(map(torch.cat, found))

    def weight_bytes_read(self, session: Session) -> int:
        """`bytes_read` for the session's last decode step, with all the experts that its rows took."""
        if self.routed is None:
            return self.bytes_read
        layers, chosen = self.routed
        ran = dict(zip(layers, (len(ids.unique()) for ids in session.routes().cpu().unbind(1)), strict=True))
        return self.bytes_read + sum(
            place.bytes_read * (ran[place.layer] - chosen) // chosen
            for place in self.placements
            if place.phase == "decode" and place.role in EXPERT_ROLES and place.layer in ran
        )

    def watched(self, see: See) -> "Engine":
        """The same engine, whose prefill shows `see` what it can of the values between its breakpoints."""
        return self

    def describe(self) -> Description:
        return Description(describe_device(self.device), self.placements, self.notes)

    def finish(self) -> None:  # noqa: B027 (an engine has nothing to close)
        pass


class ProbedEngine(Engine):
    """An engine with `Ability.PROBES`: what a search needs to weigh one matrix against another."""

    @abstractmethod
    def values(self, role: str, layer: int) -> Tensor:
        """[out, in]: the weights that decode multiplies by, in bf16 or finer."""

    @abstractmethod
    def read(self, tokens: Sequence[int], count: int, tap: Tap) -> Tensor:
        """[count, vocab]: the logits after each of the last `count` tokens, from one prefill."""


def slot_lengths(prompts: Tokens, settings: GenerationSettings) -> list[int]:
    """The slots that generation opens."""
    lengths = (len(prompt) + settings.max_new_tokens - 1 for prompt in prompts)
    return sorted(lengths, reverse=True)[: settings.batch_size]


def all_invariant(runners: Sequence[Runner]) -> bool:
    """Whether no batch size changes a bit of any of them."""
    return all(isinstance(runner, Engine) and runner.invariant for runner in runners)
