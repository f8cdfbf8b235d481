"""The paged KV cache: a pool of pages, and a table of them for each sequence.

A sliding layer keeps only its window. Its table names the same few pages over and over, as a ring.
"""

import math
from collections.abc import Sequence
from itertools import cycle, islice

import torch
from torch import Tensor

from gates.checkpoint.spec import Attention, ModelSpec
from gates.kernels.contract import PAGE, LayerCache

DTYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
# A GPU unpacks each matrix once a chunk, so it wants long ones. The CPU holds a chunk's attention scores.
PREFILL_CHUNK = {"cuda": 2048, "cpu": 512}


def pages_for(length: int) -> int:
    return -(-length // PAGE)


def _kept_pages(length: int, window: int | None) -> int:
    """A window may start and end inside a page."""
    return pages_for(length if window is None else min(length, window + PAGE))


def layer_shape(attention: Attention, lengths: Sequence[int], chunk: int) -> tuple[int, ...]:
    """[2, pages, kv_heads, PAGE, head_dim]. Sliding layers have spare pages for one chunk of prefill."""
    window, longest = attention.window, max(lengths, default=0)
    spare = _kept_pages(longest, window and window + chunk) - _kept_pages(longest, window)
    pages = sum(_kept_pages(length, window) for length in lengths) + spare
    return 2, pages, attention.kv_heads, PAGE, attention.head_dim


class _Pages:
    """Which pages each slot holds, in all layers of one window."""

    def __init__(self, count: int, slots: int, window: int | None) -> None:
        self._window, self._free = window, list(range(count))
        self._held: list[list[int]] = [[] for _ in range(slots)]
        self._passed = [0] * slots  # the pages before those that it holds

    def release(self, slot: int) -> None:
        self._free += self._held[slot]
        self._held[slot], self._passed[slot] = [], 0

    def hold(self, slot: int, start: int, end: int | None, limit: int) -> None:
        passed = 0 if self._window is None else max(0, start - self._window + 1) // PAGE
        held, leaving = self._held[slot], passed - self._passed[slot]
        self._free += held[:leaving]
        del held[:leaving]
        self._passed[slot] = passed
        if end is None or self._window is None:
            count = _kept_pages(limit - passed * PAGE, self._window)
        else:
            count = pages_for(end) - passed
        if count > len(held) + len(self._free):
            raise ValueError(f"The session was not opened with room for a sequence of {limit} tokens.")
        held += [self._free.pop() for _ in range(count - len(held))]

    def tables(self, slots: Sequence[int], width: int) -> Tensor:
        rows = [[0] * self._passed[slot] + [*islice(cycle(self._held[slot]), width)] for slot in slots]
        return torch.tensor([row[:width] for row in rows], dtype=torch.int32)


class PagedCache:
    def __init__(
        self,
        spec: ModelSpec,
        lengths: Sequence[int],
        chunk: int,
        device: torch.device,
        scales: Sequence[Tensor] | None = None,
    ) -> None:
        """`scales`, [3, kv_heads] for each layer, make it an fp8 cache."""
        shapes = [layer_shape(attention, lengths, chunk) for attention in spec.attention]
        sizes = list(map(math.prod, shapes))
        self.pool = torch.empty(sum(sizes), dtype=DTYPES["bf16" if scales is None else "fp8"], device=device)
        parts = [part.view(shape) for part, shape in zip(self.pool.split(sizes), shapes, strict=True)]
        self.layers = [
            LayerCache(keys, values, None if scales is None else scales[layer])
            for layer, (keys, values) in enumerate(parts)
        ]
        self.width = pages_for(max(lengths))
        self.limits = [0] * len(lengths)
        """The length that each slot's sequence may reach."""
        counts = {attention.window: shape[1] for attention, shape in zip(spec.attention, shapes, strict=True)}
        self._kinds = [_Pages(count, len(lengths), window) for window, count in counts.items()]
        self.kind_of = [list(counts).index(attention.window) for attention in spec.attention]
        """For each layer, its place among `tables`."""

    def allocate(self, slot: int, limit: int) -> None:
        """Start a sequence in the slot, in place of the last one."""
        if pages_for(limit) > self.width:
            raise ValueError(f"The session was not opened with room for a sequence of {limit} tokens.")
        self.limits[slot] = limit
        for pages in self._kinds:
            pages.release(slot)

    def hold(self, slot: int, start: int, end: int | None = None) -> None:
        """Give the slot what prefill needs from `start` to `end`, or else what decode needs from there on."""
        for pages in self._kinds:
            pages.hold(slot, start, end, self.limits[slot])

    def tables(self, slots: Sequence[int]) -> Tensor:
        """[kinds of layers, slots, width] int32, on the host."""
        return torch.stack([pages.tables(slots, self.width) for pages in self._kinds])
