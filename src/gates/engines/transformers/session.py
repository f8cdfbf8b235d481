"""Prefill and batched decode through a transformers model."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gates.engines.protocols import NOT_FINITE, Placement, Session, Step, Tap
from gates.engines.transformers import cache as kv
from gates.engines.transformers.roles import Roles, RoleWeight
from gates.engines.transformers.taps import find_breakpoints


class Phase:
    """The modules that run in prefill or in decode, and the placements that count their passes."""

    def __init__(self, module: Any, roles: Roles, placed: list[tuple[Placement, list[RoleWeight]]]) -> None:
        self.module = module
        self.breakpoints = find_breakpoints(module, roles)
        self._accepted = inspect.signature(module.forward).parameters
        self._placed = [(placement, {matrix.module for matrix in matrices}) for placement, matrices in placed]
        ran: set[str] = set()
        self._ran = ran
        for name in {matrix.module for matrix in roles.matrices}:
            module.get_submodule(name).register_forward_hook(lambda *_, name=name: ran.add(name))

    @torch.no_grad()
    def run(
        self, ids: Tensor, tap: Tap | None, ends: Tensor | None = None, only_ends: bool = False, **inputs: Any
    ) -> tuple[Step, Any]:
        """`ends` is the column of each row's last token, where rows are padded on the right.

        With `only_ends`, the other columns were seen in earlier steps, and the tap is spared them.
        """
        rows = torch.arange(len(ids), device=ids.device)

        def visit(op: str, layer: int | None, output: Tensor) -> Tensor:
            if tap is None:
                return output
            if not only_ends and op != "final_norm":
                return tap(op, layer, output.flatten(0, -2)).view(output.shape)
            by_row = output.reshape(len(ids), -1, output.shape[-1]).clone()
            last = rows, -1 if ends is None else ends
            by_row[last] = tap(op, layer, by_row[last])
            return by_row.view(output.shape)

        if "logits_to_keep" in self._accepted and ends is None:
            inputs["logits_to_keep"] = 1
        if "attention_mask" in self._accepted and "attention_mask" not in inputs:
            inputs["attention_mask"] = torch.ones_like(
                ids
            )  # Or some models warn of tokens that look like pads.
        self._ran.clear()
        with ExitStack() as stack:
            if tap is not None:
                for (op, layer), attach in self.breakpoints.items():
                    attach(partial(visit, op, layer), stack)
            output = self.module(input_ids=ids, return_dict=True, **inputs)
        for placement, modules in self._placed:
            placement.calls += not self._ran.isdisjoint(modules)

        logits = output.logits[rows, -1 if ends is None else ends].float()
        if tap is not None:
            logits = tap("logits", None, logits)
        return Step(logits, torch.where(logits.isfinite().all(1), logits.argmax(1), NOT_FINITE)), output


class CachedSession(Session):
    """The rows of the last step share one cache. It is taken apart only when the rows change."""

    def __init__(self, prefill: Phase, decode: Phase, device: torch.device, cache_argument: str) -> None:
        self.graph_replays: Counter[int] = Counter()
        self._prefill, self._decode, self._device, self._argument = prefill, decode, device, cache_argument
        self._lengths: dict[int, int] = {}
        self._resting: dict[int, Any] = {}
        self._batch: tuple[int, ...] = ()
        self._cache: Any = None
        self._positions = torch.empty(0)

    def prefill(self, slot: int, tokens: Sequence[int], room: int, tap: Tap | None = None) -> Step:
        if slot in self._batch:
            self._disband()
        step, output = self._prefill.run(torch.tensor([tokens], device=self._device), tap, use_cache=True)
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
        step, output = self._decode.run(ids, tap, use_cache=True, **inputs)
        self._cache, self._positions = getattr(output, self._argument), self._positions + 1
        for slot in slots:
            self._lengths[slot] += 1
        return step

    def _disband(self) -> None:
        for row, slot in enumerate(self._batch):
            self._resting[slot] = kv.row_of(self._cache, row, self._lengths[slot])
        self._batch, self._cache = (), None


class RecomputingSession(Session):
    """Reads the whole sequences at each step. Padded on the right, they suit any causal model."""

    def __init__(self, prefill: Phase, decode: Phase, device: torch.device) -> None:
        self.graph_replays: Counter[int] = Counter()
        self._prefill, self._decode, self._device = prefill, decode, device
        self._sequences: dict[int, Tensor] = {}

    def prefill(self, slot: int, tokens: Sequence[int], room: int, tap: Tap | None = None) -> Step:
        self._sequences[slot] = torch.tensor(tokens, device=self._device)
        return self._prefill.run(self._sequences[slot][None], tap, use_cache=False)[0]

    def decode(self, slots: Sequence[int], tokens: Tensor, tap: Tap | None = None) -> Step:
        for slot, token in zip(slots, tokens.to(self._device).clamp(min=0), strict=True):
            self._sequences[slot] = torch.cat((self._sequences[slot], token[None]))
        sequences = [self._sequences[slot] for slot in slots]
        ends = torch.tensor([len(sequence) - 1 for sequence in sequences], device=self._device)
        ids = pad_sequence(sequences, batch_first=True)
        return self._decode.run(ids, tap, ends, only_ends=True, use_cache=False)[0]


class SeparateRows(Session):
    """A session for each slot, where inputs or the cache are rounded.

    torch's sums differ in their last bits with the batch. That flips a code now and then, and from there on
    the row is rounded otherwise throughout: it would depend on its batch by the scheme's whole error.
    """

    def __init__(self, open_session: Callable[[], Session]) -> None:
        self.graph_replays: Counter[int] = Counter()
        self._sessions: dict[int, Session] = defaultdict(open_session)

    def prefill(self, slot: int, tokens: Sequence[int], room: int, tap: Tap | None = None) -> Step:
        return self._sessions[slot].prefill(0, tokens, room, tap)

    def decode(self, slots: Sequence[int], tokens: Tensor, tap: Tap | None = None) -> Step:
        rows = zip(slots, tokens.split(1), strict=True)
        steps = [self._sessions[slot].decode([0], token, tap) for slot, token in rows]
        return Step(*map(torch.cat, zip(*steps, strict=True)))
