"""Prefill and batched decode through a transformers model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import median_low
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gates.engines.protocols import Session, Step, Tap, Tokens
from gates.engines.transformers import cache as kv
from gates.engines.transformers.phase import Phase

_ALWAYS_SHARED = 512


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
    """A session of its own for each sequence that is longer than `shared_length`, and one for the others.

    torch's sums differ in their last bits with the batch. Where inputs or the cache are rounded, that flips a
    code now and then, and from there on the row differs by the scheme's whole error. And a session pads its
    rows to the longest, so a few long sequences would multiply the memory of all.
    """

    def __init__(self, open_session: Callable[[], _Session], shared_length: int = 0) -> None:
        super().__init__()
        self._open, self._shared, self._shared_length = open_session, open_session(), shared_length
        self._sessions: dict[int, _Session] = {}

    def prefill(self, slot: int, tokens: Sequence[int], room: int, tap: Tap | None = None) -> Step:
        alone = len(tokens) + room > self._shared_length
        session = self._sessions[slot] = self._open() if alone else self._shared
        step = session.prefill(slot, tokens, room, tap)
        self._routes = session._routes
        return step

    def decode(self, slots: Sequence[int], tokens: Tensor, tap: Tap | None = None) -> Step:
        groups: dict[_Session, list[int]] = defaultdict(list)
        for row, slot in enumerate(slots):
            groups[self._sessions[slot]].append(row)

        def decode(session: _Session, rows: list[int]) -> Step:
            step = session.decode([slots[row] for row in rows], tokens[rows], tap)
            self._routes = session._routes
            return step

        step = self._joined(decode(*group) for group in groups.items())
        order = torch.tensor([row for rows in groups.values() for row in rows]).argsort().tolist()
        self._routes = self._routes and [self.routes()[order]]
        return Step(step.logits[order], step.tokens[order])


def shared_length(lengths: Sequence[int]) -> int:
    """The longest of these sequences that shares a session with the rest, being not far beyond them."""
    limit = max(_ALWAYS_SHARED, 2 * median_low(lengths or [0]))
    return max((length for length in lengths if length <= limit), default=0)
