"""Products of FP8 weights and inputs on Hopper's tensor cores. `rounded.py` simulates all other schemes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gates.engines.native.linear import Linear
from gates.engines.native.mixture import ExpertLinear
from gates.engines.native.ops import Ops
from gates.engines.protocols import Placement
from gates.formats.inputs import InputScheme
from gates.kernels import fp8, rows
from gates.kernels.contract import Route
from gates.kernels.fp8_rows import Fp8Rows, Scaling, round_rows
from gates.kernels.linear import PackedMatrix
from gates.kernels.stacks import PackedStack


def _scaling(schemes: Sequence[InputScheme], device: torch.device) -> Scaling:
    """From the scheme of each expert, or that of a dense matrix."""
    first = schemes[0]
    stored = None if first.scale is None else torch.tensor([each.scale for each in schemes], device=device)
    return Scaling(first.grouped, stored)


class Fp8Linear(Linear):
    pieces: list[PackedMatrix]  # type: ignore[assignment]

    def __init__(self, pieces: list[Any], placement: Placement, scheme: InputScheme) -> None:
        super().__init__(pieces, True, placement)
        self._scaling = _scaling([scheme], pieces[0].device)
        self._prefill = placement.phase == "prefill" and placement.role != "head"
        self._normed: tuple[Tensor, Fp8Rows] | None = None
        """What `add_norm` made, until the product takes it."""

    def add_norm(
        self, ops: Ops, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total, x, rounded = rows.add_norm_rounded(residual, update, weight, eps, self._scaling)
        self._normed = x, rounded
        return total, x

    def __call__(self, x: Tensor, sizes: Sequence[int] = ()) -> Tensor:
        rounded = self._rounded(x)
        products = [fp8.multiply(piece, piece.bias, rounded, self._prefill) for piece in self.pieces]
        return products[0] if len(products) == 1 else torch.cat(products, dim=1)

    def gated(
        self, x: Tensor, ops: Ops, activation: str, keep_halves: bool, sizes: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor | None]:
        if (fused := self.pieces[0]).gated:
            return fp8.multiply_gated(fused, fused.bias, self._rounded(x), self._prefill, keep_halves)
        halves = self(x)
        return ops.activate(halves, activation), halves

    def _rounded(self, x: Tensor) -> Fp8Rows:
        self.placement.calls += 1
        normed, self._normed = self._normed, None
        return normed[1] if normed and normed[0] is x else round_rows(x, self._scaling)  # a tap may replace x


class Fp8Experts(ExpertLinear):
    rounds = True
    stack: PackedStack

    def __init__(self, stack: Any, placement: Placement, schemes: Sequence[InputScheme]) -> None:
        """`schemes` has that of each module, expert by expert."""
        super().__init__(stack, True, placement)
        self._scaling = _scaling(schemes[:: len(schemes) // len(stack)], stack.device)

    def __call__(self, x: Tensor, route: Route) -> Tensor:
        return fp8.multiply(self.stack, None, self._rounded(x, route))

    def gated(self, x: Tensor, route: Route, ops: Ops, activation: str) -> Tensor:
        return fp8.multiply_gated(self.stack, None, self._rounded(x, route))[0]

    def _rounded(self, x: Tensor, route: Route) -> Fp8Rows:
        self.placement.calls += 1
        return round_rows(x, self._scaling, route.groups)
