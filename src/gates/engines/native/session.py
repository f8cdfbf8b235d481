"""Sequences in a paged cache, advanced by prefill and by decode steps. On a GPU, decode replays graphs."""

import functools
import gc
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from gates.engines.devices import activate
from gates.engines.native.cache import PagedCache
from gates.engines.native.decoder import Angles, Decoder, Pass
from gates.engines.native.passes import PrefillPass, longest_shared, plan
from gates.engines.protocols import Session, Step, Tap, Tokens
from gates.kernels.contract import PAGE, Batch

Captured = TypeVar("Captured")
_ROW_GROUP = 32
_Output = tuple[Step, list[list[Tensor]]]
"""A call's step, and the `routes` of each of its passes."""


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


class GraphPool:
    """Graphs that share their scratch memory. Replaying one may overwrite the outputs of another."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _capture_stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(self._stream):  # so that cuBLAS makes its workspace outside any graph
            ones = torch.ones(16, 16, dtype=torch.bfloat16, device=device)
            torch.mm(ones, ones, out_dtype=torch.float32)

    def capture(self, work: Callable[[], Captured]) -> tuple[torch.cuda.CUDAGraph, Captured]:
        """Record `work` without running it. `torch.cuda.graph` would also wait, and drop caches."""
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # freeing an old graph in the middle of a capture would void it
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    return graph, work()
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()


@dataclass
class _DecodeBuffers:
    """The fixed buffers of decode steps with one number of rows, and their graph once it is captured."""

    batches: list[Batch]
    """One for each kind of layer. They share their tokens and positions."""
    replay: tuple[torch.cuda.CUDAGraph, _Output] | None = None
    warm: bool = False


class NativeSession(Session):
    def __init__(
        self, prefiller: Decoder, decoder: Decoder, lengths: Sequence[int], chunk: int, invariant: bool
    ) -> None:
        self.graph_replays: Counter[int] = Counter()
        self._prefiller, self._decoder, self._chunk = prefiller, decoder, chunk
        self._invariant = invariant
        self._shared = longest_shared(prefiller.spec, chunk) if prefiller.shares_passes else 0
        self._device = decoder.embedding.device
        self.cache = PagedCache(decoder.spec, lengths, chunk, self._device, decoder.cache_scales)
        self.angles = Angles(decoder.spec, self.cache.width * PAGE, self._device)
        self._lengths = [0] * len(lengths)
        self._routes: list[list[Tensor]] = []  # those of the last call
        self._prefills: dict[tuple[int, ...], tuple[list[PrefillPass], torch.cuda.CUDAGraph, _Output]] = {}
        self._buffers: dict[int, _DecodeBuffers] = {}
        self._loaded: tuple[int, ...] = ()  # the slots whose tables and positions are on the device
        self._graphs = GraphPool(self._device) if self._device.type == "cuda" else None

    def reserve(self, slot: int, length: int, room: int) -> None:
        """Start a sequence whose first `length` keys and values the caller will write."""
        self.cache.allocate(slot, length + room)
        self.cache.hold(slot, length)
        self._lengths[slot], self._loaded = length, ()

    def prefill(self, slot: int, tokens: Sequence[int], room: int, tap: Tap | None = None) -> Step:
        passes = self._plan([slot], [tokens], room)
        with self._running():
            step, self._routes = self._prefill(self._upload(passes), tap)
        return step

    def prefill_many(self, slots: Sequence[int], prompts: Tokens, room: int, replay: bool = False) -> Step:
        passes, lengths = self._plan(slots, prompts, room), tuple(map(len, prompts))
        with self._running():
            if replay and self._graphs:
                step, self._routes = self._replay_prefill(self._graphs, lengths, passes)
            else:
                step, self._routes = self._prefill(self._upload(passes), None)
        return step

    def decode(self, slots: Sequence[int], tokens: Tensor, tap: Tap | None = None) -> Step:
        if any(self._lengths[slot] >= self.cache.limits[slot] for slot in slots):
            raise ValueError("A sequence has used up the room that its prefill reserved.")
        rows, padding = len(slots), 0 if tap else self._padding(len(slots))
        buffers = self._load((*slots, *[slots[-1]] * padding))
        if tokens is not (fed := buffers.batches[0].tokens):
            fed.copy_(torch.cat((tokens, tokens[-1:].expand(padding))) if padding else tokens)
        for slot in slots:
            self._lengths[slot] += 1
        with self._running():
            if self._graphs is None or tap is not None or not buffers.warm:
                buffers.warm = buffers.warm or tap is None  # this step compiles what the capture will need
                step, routes = self._step(buffers.batches, tap)
            else:
                if buffers.replay is None:
                    buffers.replay = self._graphs.capture(lambda: self._step(buffers.batches, None))
                graph, (step, routes) = buffers.replay
                graph.replay()
                self.graph_replays[rows] += 1
        if padding:
            step, routes = Step(step.logits[:rows], step.tokens[:rows]), [[each[:rows] for each in routes[0]]]
        self._routes = routes
        return step

    def routes(self) -> Tensor:
        """[tokens, routed layers, chosen]: the experts that the last call took."""
        return torch.cat([torch.stack(each, dim=1) for each in self._routes])

    def _padding(self, rows: int) -> int:
        """Copies of the last row to add, since each number of rows costs a graph and its logits."""
        if self._graphs is None or not self._invariant or rows <= _ROW_GROUP // 2:
            return 0
        return min(-rows % _ROW_GROUP, len(self._lengths) - rows)

    def _plan(self, slots: Sequence[int], prompts: Tokens, room: int) -> list[PrefillPass]:
        if any(not each or min(each) < 0 or max(each) >= self._decoder.spec.vocab_size for each in prompts):
            raise ValueError("A prompt needs at least one token, and only ids of the model's vocabulary.")
        passes = plan(self.cache, slots, prompts, room, self._chunk, self._shared)
        for slot, prompt in zip(slots, prompts, strict=True):
            self._lengths[slot], self._loaded = len(prompt), ()
        return passes

    def _upload(self, passes: list[PrefillPass]) -> list[PrefillPass]:
        def sent(tensor: Tensor) -> Tensor:
            return _fill(torch.empty_like(tensor, device=self._device), tensor)

        return [replace(each, tensors=list(map(sent, each.tensors))) for each in passes]

    def _prefill(self, passes: list[PrefillPass], tap: Tap | None) -> _Output:
        decoder, routes, residuals, updates = self._prefiller, [], [], []
        for each in passes:
            run = Pass(each.batches(), self.cache, self.angles, tap, each.prompt_length)
            residual, update = decoder.hidden(run)
            routes.append(run.routes)
            if each.final:
                residuals.append(residual[ends := each.last_rows()])
                updates += [] if update is None else [update[ends]]
        last, added = torch.cat(residuals), torch.cat(updates) if updates else None
        if self._invariant:
            logits = decoder.logits(last, added, tap)
        else:  # torch's product, which must see one row
            rows = (slice(row, row + 1) for row in range(len(last)))
            logits = torch.cat(
                [
                    decoder.logits(last[row].clone(), None if added is None else added[row].clone(), tap)
                    for row in rows
                ]
            )
        return Step(logits, decoder.ops.argmax(logits)), routes

    def _replay_prefill(
        self, graphs: GraphPool, lengths: tuple[int, ...], passes: list[PrefillPass]
    ) -> _Output:
        if lengths not in self._prefills:
            fixed = self._upload(passes)
            output = self._prefill(fixed, None)  # this compiles what the capture will need
            self._prefills[lengths] = fixed, *graphs.capture(lambda: self._prefill(fixed, None))
            return output
        fixed, graph, output = self._prefills[lengths]
        for buffers, given in zip(fixed, passes, strict=True):
            for buffer, tensor in zip(buffers.tensors, given.tensors, strict=True):
                _fill(buffer, tensor)
        graph.replay()
        return output

    def _running(self) -> AbstractContextManager[object]:
        # The CPU path is thousands of small ops, and autograd's bookkeeping would add a fifth to a step.
        return activate(self._device) if self._graphs else torch.inference_mode()

    def _load(self, slots: tuple[int, ...]) -> _DecodeBuffers:
        rows = len(slots)
        if rows not in self._buffers:
            tokens = torch.empty(rows, dtype=torch.int64, device=self._device)
            positions = tokens.new_empty(rows, dtype=torch.int32)
            tables = [positions.new_empty(rows, self.cache.width) for _ in set(self.cache.kind_of)]
            self._buffers[rows] = _DecodeBuffers([Batch(tokens, positions, table) for table in tables])
        buffers = self._buffers[rows]
        if slots != self._loaded:
            _fill(buffers.batches[0].positions, torch.tensor([self._lengths[slot] for slot in slots]).int())
            for batch, table in zip(buffers.batches, self.cache.tables(slots), strict=True):
                _fill(batch.tables, table)
            self._loaded = slots
        return buffers

    def _step(self, batches: list[Batch], tap: Tap | None) -> _Output:
        """Leaves the batches ready for the next greedy step."""
        batch, run = batches[0], Pass(batches, self.cache, self.angles, tap)
        logits = self._decoder.logits(*self._decoder.hidden(run), tap)
        self._decoder.ops.argmax(logits, out=batch.tokens)
        batch.positions.add_(1)
        return Step(logits, batch.tokens), [run.routes]


def _fill(buffer: Tensor, values: Tensor) -> Tensor:
    """From the host, which does not wait for the device."""
    return buffer.copy_(values.pin_memory() if buffer.is_cuda else values, non_blocking=True)
