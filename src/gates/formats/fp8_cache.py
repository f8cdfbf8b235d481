"""The fp8 KV cache, and attention over it with both products in E4M3, as FlashAttention 3 computes it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gates.formats.base import to_e4m3

# A softmax's largest weight is scaled to this before the rounding, so that small ones stay above zero.
PEAK_WEIGHT = 256.0


@dataclass(frozen=True)
class Fp8Cache:
    """One layer's multipliers: one for all KV heads, or one for each."""

    q: tuple[float, ...] = (1.0,)
    k: tuple[float, ...] = (1.0,)
    v: tuple[float, ...] = (1.0,)

    def scales(self, kv_heads: int, device: torch.device) -> Tensor:
        """[3, kv_heads] fp32: those of queries, keys and values. Query heads go by their KV head."""
        parts = (torch.tensor(part, dtype=torch.float32) for part in (self.q, self.k, self.v))
        return torch.stack([part.expand(kv_heads) for part in parts]).to(device)


def cache_codes(x: Tensor, scales: Tensor) -> Tensor:
    """Queries, keys or values in E4M3. `scales` broadcasts over `x`."""
    return to_e4m3(x.bfloat16().float() / scales)


def fp8_softmax(scores: Tensor) -> Tensor:
    """Over the last axis. The weights are rounded to E4M3, and divided by their sum before the rounding."""
    weights = scores.softmax(-1)
    unit = weights.amax(-1, keepdim=True) / PEAK_WEIGHT
    return to_e4m3(weights / unit).float() * unit
