"""The steps between matrix products, and the choice of who computes them."""

from typing import Protocol

import torch
from torch import Tensor

from gates.engines.native import torch_ops
from gates.kernels.contract import Batch, LayerCache, Rotation, Route, Routing


class Ops(Protocol):
    """Each gives a row the same bits in any batch. What feeds a matrix product is bf16, the rest fp32."""

    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The residual plus the update, and the RMS norm of that sum."""

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The RMS norm, in fp32."""

    def rope_store(self, qkv: Tensor, rotation: Rotation, batch: Batch, cache: LayerCache) -> Tensor:
        """Rotate queries and keys, cache keys and values, and return [rows, queries + keys]."""

    def attend(
        self, rotated: Tensor, batch: Batch, cache: LayerCache, window: int | None, scale: float
    ) -> Tensor:
        """Causal attention of `rope_store`'s queries over the cache."""

    def activate(self, gate_up: Tensor, activation: str) -> Tensor:
        """`silu` or `gelu_tanh` of the first half, times the second."""

    def route(self, scores: Tensor, rule: Routing) -> Route:
        """[rows, experts] -> the best of each row. A NaN counts as the best, and spoils the weights."""

    def combine(self, products: Tensor, route: Route) -> Tensor:
        """[rows × chosen, width] -> each row's weighted sum, the best expert first."""

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """`cap` × tanh(logits / `cap`). What is not finite stays so."""

    def argmax(self, logits: Tensor, out: Tensor | None = None) -> Tensor:
        """The lowest id among a row's largest, or -1 if the row is not finite."""


def ops_for(device: torch.device) -> Ops:
    if device.type == "cuda":
        from gates.kernels import ops

        return ops
    return torch_ops
