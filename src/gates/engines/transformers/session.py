"""Prefill and batched decode through a transformers model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gates.engines.protocols import Session, Step, Tap, Tokens
from gates.engines.transformers import cache as kv
from gates.engines.transformers.phase import Phase


class _Session(Session):
    def __init__(self) -> None:
        self.graph_replays: Counter[int] = Counter()
        self._routes: list[Tensor] = []

    def prefill_many(self, slots: Sequence[int], prompts: Tokens, room: int, replay: bool = False) -> Step:
        return self._joined(self.prefill(*each, room) for each in zip(slots, prompts, strict=True))

    def routes(self) -> Tensor:
        return torch.cat(self._routes)

    def _joined(self, calls: Iterable[Step]) -> Step:
        """Several calls as one. Each is made only when the last one's routes have been kept."""
        steps, routes = [], []
        for step in calls:
            steps.append(step)
            routes += self._routes
        self._routes = routes
        return Step(*map(torch.cat, zip(*steps, strict=True)))


class CachedSession(_Session):
    """The rows of the last step share one cache. It is taken apart only when the rows change."""

    def __init__(self, prefill: Phase, decode: Phase, device: torch.device, cache_argument: str) -> None:
        super().__init__()
        self._prefill, self._decode, self._device, self._argument = prefill, decode, device, cache_argument
        self._lengths: dict[int, int] = {}
        self._resting: dict[int, Any] = {}
        self._batch: tuple[int, ...] = ()
        self._cache: Any = None
        self._positions = torch.empty(0)

    def prefill(self, slot: int, tokens: Sequence[int], room: int, tap: Tap | None = None) -> Step:
        if slot in self._batch:
            self._disband()
        step, output, self._routes = self._prefill.run(
            torch.tensor([tokens], device=self._device), tap, use_cache=True
        )
        self._resting[slot], self._lengths[slot] = getattr(output, self._argument), len(tokens)
        return step

    def decode(self, slots: Sequence[int], tokens: Tensor, tap: Tap | None = None) -> Step:
        lengths = [self._lengths[slot] for slot in slots]
        if tuple(slots) != self._batch:
            self._disband()
            self._cache = kv.join([self._resting.pop(slot) for slot in slots], lengths)
            self._batch, self._positions = tuple(slots), torch.tensor(lengths, device=self._device)[:, None]
        inputs = {self._argument: self._cache}
        if kv.has_positions(self._cache):
            behind = torch.arange(max(lengths), -1, -1, device=self._device)
            inputs |= {"position_ids": self._positions, "attention_mask": (behind <= self._positions).long()}
        ids = tokens.to(self._device).clamp(min=0)[:, None]
        step, output, self._routes = self._decode.run(ids, tap, use_cache=True, **inputs)
        self._cache, self._positions = getattr(output, self._argument), self._positions + 1
        for slot in slots:
            self._lengths[slot] += 1
        return step

    def _disband(self) -> None:
        for row, slot in enumerate(self._batch):
            self._resting[slot] = kv.row_of(self._cache, row, self._lengths[slot])
        self._batch, self._cache = (), None


class RecomputingSession(_Session):
    """Reads the whole sequences at each step. Padded on the right, they suit any causal model."""

    def __init__(self, prefill: Phase, decode: Phase, device: torch.device) -> None:
        super().__init__()
        self._prefill, self._decode, self._device = prefill, decode, device
        self._sequences: dict[int, Tensor] = {}

    def prefill(self, slot: int, tokens: Sequence[int], room: int, tap: Tap | None = None) -> Step:
        self._sequences[slot] = torch.tensor(tokens, device=self._device)
        step, _, self._routes = self._prefill.run(self._sequences[slot][None], tap, use_cache=False)
        return step

    def decode(self, slots: Sequence[int], tokens: Tensor, tap: Tap | None = None) -> Step:
        for slot, token in zip(slots, tokens.to(self._device).clamp(min=0), strict=True):
            self._sequences[slot] = torch.cat((self._sequences[slot], token[None]))
        sequences = [self._sequences[slot] for slot in slots]
        ends = torch.tensor([len(sequence) - 1 for sequence in sequences], device=self._device)
        ids = pad_sequence(sequences, batch_first=True)
        step, _, self._routes = self._decode.run(ids, tap, ends, only_ends=True, use_cache=False)
        return step


class SeparateRows(_Session):
    """A session for each slot, where a row would depend on its batch.

    torch's sums differ in their last bits with the batch. Where inputs or the cache are rounded, that flips a
    code now and then, and from there on the row differs by the scheme's whole error.
    """

    def __init__(self, open_session: Callable[[], _Session]) -> None:
        super().__init__()
        self._sessions: dict[int, _Session] = defaultdict(open_session)

    def prefill(self, slot: int, tokens: Sequence[int], room: int, tap: Tap | None = None) -> Step:
        step = self._sessions[slot].prefill(0, tokens, room, tap)
        self._routes = self._sessions[slot]._routes
        return step

    def decode(self, slots: Sequence[int], tokens: Tensor, tap: Tap | None = None) -> Step:
        return self._joined(self._alone(*row, tap) for row in zip(slots, tokens.split(1), strict=True))

    def _alone(self, slot: int, token: Tensor, tap: Tap | None) -> Step:
        step = self._sessions[slot].decode([0], token, tap)
        self._routes = self._sessions[slot]._routes
        return step
