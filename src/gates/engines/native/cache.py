"""The paged KV cache: a pool of pages, and a table of them for each sequence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gates.checkpoint.spec import ModelSpec
from gates.kernels.contract import PAGE, LayerCache

DTYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


def pages_for(length: int) -> int:
    return -(-length // PAGE)


class PagedCache:
    def __init__(
        self, spec: ModelSpec, lengths: Sequence[int], device: torch.device, scales: Tensor | None = None
    ) -> None:
        """`scales`, [layers, 3, kv_heads], makes it an fp8 cache."""
        pages = sum(map(pages_for, lengths))
        shape = (spec.layers, 2, pages, spec.attention[0].kv_heads, PAGE, spec.attention[0].head_dim)
        self.pool = torch.empty(shape, dtype=DTYPES["bf16" if scales is None else "fp8"], device=device)
        self.layers = [
            LayerCache(keys, values, None if scales is None else scales[layer])
            for layer, (keys, values) in enumerate(self.pool)
        ]
        self.width = pages_for(max(lengths))
        self._free = list(range(pages))
        self._pages: list[list[int]] = [[] for _ in lengths]

        frequencies = torch.tensor(spec.attention[0].rope.frequencies, dtype=torch.float32, device=device)
        angles = torch.arange(self.width * PAGE, device=device)[:, None] * frequencies
        self.cos, self.sin = angles.double().cos().float(), angles.double().sin().float()

    def allocate(self, slot: int, length: int) -> None:
        """Give the slot pages for `length` tokens, in place of those it had."""
        self._free += self._pages[slot]
        self._pages[slot] = []
        count = pages_for(length)
        if count > min(self.width, len(self._free)):
            raise ValueError(f"The session was not opened with room for a sequence of {length} tokens.")
        self._pages[slot] = [self._free.pop() for _ in range(count)]

    def tables(self, slots: Sequence[int]) -> Tensor:
        """[slots, width] int32, on the host."""
        rows = [self._pages[slot] + [0] * (self.width - len(self._pages[slot])) for slot in slots]
        return torch.tensor(rows, dtype=torch.int32)
