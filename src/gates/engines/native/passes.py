"""Prompts -> the passes that prefill them. Short ones share a pass, and a long one has one for each chunk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from gates.checkpoint.spec import ModelSpec
from gates.engines.native.cache import PagedCache, pages_for
from gates.engines.protocols import Tokens
from gates.kernels.contract import Batch, Sequences


@dataclass
class PrefillPass:
    """The inputs of one forward pass of prefill."""

    sizes: tuple[int, ...]
    """The rows of each sequence."""
    prompt_length: int
    """The length of its longest prompt."""
    final: bool
    """Whether its prompts end in this pass."""
    tensors: list[Tensor]
    """Tokens, positions, the sequences' bounds, and the tables of each kind of layer."""

    def batches(self) -> list[Batch]:
        tokens, positions, bounds, *tables = self.tensors
        return [Batch(tokens, positions, table, Sequences(self.sizes, bounds)) for table in tables]

    def last_rows(self) -> Tensor:
        _, _, bounds, *_ = self.tensors
        return bounds[1:] - 1


def longest_shared(spec: ModelSpec, chunk: int) -> int:
    """The longest prompt that may share a pass. A longer one needs spare pages or longrope's factors."""
    limits = (limit for each in spec.attention for limit in (each.window, each.rope.short_context))
    return min([chunk, *filter(None, limits)])


def plan(
    cache: PagedCache, slots: Sequence[int], prompts: Tokens, room: int, chunk: int, shared: int
) -> list[PrefillPass]:
    """Lays out the passes on the host, and takes their pages. Prompts of up to `shared` tokens share one."""
    for slot, prompt in zip(slots, prompts, strict=True):
        cache.allocate(slot, len(prompt) + room)
    passes = []
    for group in _groups(list(map(len, prompts)), chunk, shared):
        own_slots, longest = slots[group], max(map(len, prompts[group]))
        for start in range(0, longest, chunk):
            pieces = [prompt[start : start + chunk] for prompt in prompts[group]]
            sizes = tuple(map(len, pieces))
            for slot, size in zip(own_slots, sizes, strict=True):
                cache.hold(slot, start, start + size)
            tables = cache.tables(own_slots)[:, :, : pages_for(start + max(sizes))]
            if len(sizes) > 1:
                tables = tables[:, [index for index, size in enumerate(sizes) for _ in range(size)]]
            tokens = torch.tensor([token for piece in pieces for token in piece])
            positions = torch.cat([torch.arange(start, start + size, dtype=torch.int32) for size in sizes])
            bounds = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32)
            tensors = [tokens, positions, bounds, *tables.contiguous()]
            passes.append(PrefillPass(sizes, longest, start + chunk >= longest, tensors))
        for slot, prompt in zip(own_slots, prompts[group], strict=True):
            cache.hold(slot, len(prompt))
    return passes


def _groups(lengths: Sequence[int], chunk: int, shared: int) -> Iterator[slice]:
    first = rows = 0
    for index, length in enumerate(lengths):
        taken = length if length <= shared else chunk
        if rows + taken > chunk:
            yield slice(first, index)
            first, rows = index, 0
        rows += taken
    yield slice(first, None)
