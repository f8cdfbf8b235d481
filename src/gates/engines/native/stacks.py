"""One role of all of a layer's experts, and its products in plain torch."""

from collections.abc import Callable, Sequence
from typing import Protocol, Self

import torch
from torch import Tensor

from gates.engines.native.dense import DenseMatrix
from gates.formats.base import spread
from gates.kernels.contract import Route, Routing


class Stack(Protocol):
    """`x` is bf16: [rows, in], shared by a row's choices, or [rows × chosen, in].

    Products are [rows × chosen, out] fp32.
    """

    nbytes: int

    @property
    def kernel(self) -> str: ...

    @property
    def vendor_kernel(self) -> str: ...

    def __len__(self) -> int: ...

    def __getitem__(self, expert: int) -> Tensor:
        """[out, in], in bf16 or finer."""

    def to_bf16(self) -> Tensor:
        """[experts × out, in]."""

    def vendor(self, x: Tensor, route: Route) -> Tensor:
        """Torch's own product, whose bits may depend on the rows that share an expert."""

    def multiply(self, x: Tensor, route: Route, x_scales: Tensor | None = None) -> Tensor:
        """The batch-invariant product. `x_scales` [rows of x, blocks] multiplies each 128 columns of `x`."""

    def multiply_gated(self, x: Tensor, route: Route) -> Tensor | None:
        """`activate` of that product. None if no one kernel does both."""

    def mix_single(self, down: Self, x: Tensor, scores: Tensor, rule: Routing) -> tuple[Tensor, Route] | None:
        """`mixture.mix` of a single row, in fewer kernels and with the same bits. None if there are none."""


class DenseStack:
    kernel, vendor_kernel = DenseMatrix.kernel, DenseMatrix.vendor_kernel

    def __init__(self, experts: Sequence[DenseMatrix]) -> None:
        self.experts = experts
        self.nbytes = sum(expert.nbytes for expert in experts)

    def __len__(self) -> int:
        return len(self.experts)

    def __getitem__(self, expert: int) -> Tensor:
        return self.experts[expert].values

    def to_bf16(self) -> Tensor:
        return torch.cat([expert.to_bf16() for expert in self.experts])

    def vendor(self, x: Tensor, route: Route) -> Tensor:
        return self._by_expert(DenseMatrix.vendor, x, route)

    def multiply(self, x: Tensor, route: Route, x_scales: Tensor | None = None) -> Tensor:
        scaled = x if x_scales is None else x * spread(x_scales, x.shape[1])
        return self._by_expert(DenseMatrix.multiply, scaled, route)

    def multiply_gated(self, x: Tensor, route: Route) -> None:
        return None

    def mix_single(self, down: Self, x: Tensor, scores: Tensor, rule: Routing) -> None:
        return None

    def _by_expert(
        self, multiply: Callable[[DenseMatrix, Tensor], Tensor], x: Tensor, route: Route
    ) -> Tensor:
        choices = route.experts.flatten()
        products = x.new_empty(len(choices), len(self[0]), dtype=torch.float32)
        for expert in choices.unique().tolist():
            (taken,) = torch.where(choices == expert)
            products[taken] = multiply(self.experts[expert], x[taken // (len(choices) // len(x))])
        return products
