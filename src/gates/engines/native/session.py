"""Sequences in a paged cache, advanced by prefill and by decode steps. On a GPU, decode replays graphs."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from gates.engines.devices import activate
from gates.engines.native.angles import Angles
from gates.engines.native.cache import PagedCache
from gates.engines.native.decoder import Decoder, Pass
from gates.engines.native.graphs import GraphPool
from gates.engines.protocols import Step, Tap
from gates.kernels.contract import PAGE, Batch


@dataclass
class _Lane:
    """The fixed buffers of decode steps with one number of rows, and their graph once it is captured."""

    batches: list[Batch]
    """One for each kind of layer. They share their tokens and positions."""
    replay: tuple[torch.cuda.CUDAGraph, tuple[Step, Pass]] | None = None
    warm: bool = False


class NativeSession:
    def __init__(self, prefiller: Decoder, decoder: Decoder, lengths: Sequence[int], chunk: int) -> None:
        self.graph_replays: Counter[int] = Counter()
        self._prefiller, self._decoder, self._chunk = prefiller, decoder, chunk
        self._device = decoder.embedding.device
        self.cache = PagedCache(decoder.spec, lengths, chunk, self._device, decoder.cache_scales)
        self.angles = Angles(decoder.spec, self.cache.width * PAGE, self._device)
        self._lengths = [0] * len(lengths)
        self._passes: list[Pass] = []  # those of the last call
        self._lanes: dict[int, _Lane] = {}
        self._loaded: tuple[int, ...] = ()  # the slots whose tables and positions are on the device
        self._graphs = GraphPool(self._device) if self._device.type == "cuda" else None

    def reserve(self, slot: int, length: int, room: int) -> None:
        """Start a sequence whose first `length` keys and values the caller will write."""
        self.cache.allocate(slot, length + room)
        self._settle(slot, length)

    def prefill(self, slot: int, tokens: Sequence[int], room: int, tap: Tap | None = None) -> Step:
        if not tokens or min(tokens) < 0 or max(tokens) >= self._decoder.spec.vocab_size:
            raise ValueError("A prompt needs at least one token, and only ids of the model's vocabulary.")
        self.cache.allocate(slot, len(tokens) + room)
        self._passes = []
        with self._running():
            for start in range(0, len(tokens), self._chunk):
                ids = torch.tensor(tokens[start : start + self._chunk], device=self._device)
                positions = torch.arange(start, start + len(ids), dtype=torch.int32, device=self._device)
                self.cache.hold(slot, start, start + len(ids))
                tables = [table.to(self._device) for table in self.cache.tables([slot])]
                batches = [Batch(ids, positions, table, True) for table in tables]
                self._passes.append(Pass(batches, self.cache, self.angles, tap, len(tokens)))
                residual, update = self._prefiller.hidden(self._passes[-1])
            self._settle(slot, len(tokens))
            last = None if update is None else update[-1:].clone()
            logits = self._prefiller.logits(residual[-1:].clone(), last, tap)
            return Step(logits, self._prefiller.ops.argmax(logits))

    def decode(self, slots: Sequence[int], tokens: Tensor, tap: Tap | None = None) -> Step:
        if any(self._lengths[slot] >= self.cache.limits[slot] for slot in slots):
            raise ValueError("A sequence has used up the room that its prefill reserved.")
        lane = self._load(tuple(slots))
        if tokens is not lane.batches[0].tokens:
            lane.batches[0].tokens.copy_(tokens)
        for slot in slots:
            self._lengths[slot] += 1
        with self._running():
            if self._graphs is None or tap is not None or not lane.warm:
                lane.warm = lane.warm or tap is None  # this step compiles what the capture will need
                step, run = self._step(lane.batches, tap)
            else:
                if lane.replay is None:
                    lane.replay = self._graphs.capture(lambda: self._step(lane.batches, None))
                graph, (step, run) = lane.replay
                graph.replay()
                self.graph_replays[len(slots)] += 1
        self._passes = [run]
        return step

    def routes(self) -> Tensor:
        """[tokens, routed layers, chosen]: the experts that the last call took."""
        return torch.cat([torch.stack(run.routes, dim=1) for run in self._passes])

    def _settle(self, slot: int, length: int) -> None:
        """Make a sequence of this length ready for decode."""
        self.cache.hold(slot, length)
        self._lengths[slot], self._loaded = length, ()

    def _running(self) -> AbstractContextManager[object]:
        # The CPU path is thousands of small ops, and autograd's bookkeeping would add a fifth to a step.
        return activate(self._device) if self._graphs else torch.inference_mode()

    def _load(self, slots: tuple[int, ...]) -> _Lane:
        rows = len(slots)
        if rows not in self._lanes:
            tokens = torch.empty(rows, dtype=torch.int64, device=self._device)
            positions = tokens.new_empty(rows, dtype=torch.int32)
            tables = [positions.new_empty(rows, self.cache.width) for _ in set(self.cache.kind_of)]
            self._lanes[rows] = _Lane([Batch(tokens, positions, table, False) for table in tables])
        lane = self._lanes[rows]
        if slots != self._loaded:
            lane.batches[0].positions.copy_(torch.tensor([self._lengths[slot] for slot in slots]))
            for batch, table in zip(lane.batches, self.cache.tables(slots), strict=True):
                batch.tables.copy_(table)
            self._loaded = slots
        return lane

    def _step(self, batches: list[Batch], tap: Tap | None) -> tuple[Step, Pass]:
        """Leaves the batches ready for the next greedy step."""
        batch, run = batches[0], Pass(batches, self.cache, self.angles, tap)
        logits = self._decoder.logits(*self._decoder.hidden(run), tap)
        self._decoder.ops.argmax(logits, out=batch.tokens)
        batch.positions.add_(1)
        return Step(logits, batch.tokens), run
