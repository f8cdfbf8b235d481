"""A role's matrix as the decoder sees it: bf16 rows in, fp32 rows out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gates.engines.native.ops import Ops
from gates.engines.protocols import Placement


class Matrix(Protocol):
    """Weights in one format, ready on a device. `x` is [rows, in] bf16, and products are [rows, out] fp32."""

    device: torch.device
    nbytes: int
    bias: Tensor | None

    @property
    def kernel(self) -> str: ...

    @property
    def vendor_kernel(self) -> str: ...

    def to_bf16(self) -> Tensor:
        """[out, in]."""

    def rows(self, ids: Tensor) -> Tensor:
        """[ids, in] fp32, of a matrix in bf16 or lossless12. A negative id reads as 0."""

    def vendor(self, x: Tensor, sizes: Sequence[int] = ()) -> Tensor:
        """Torch's own product, whose bits may depend on the number of rows.

        `sizes` cuts the rows into runs, each of which gets the bits that it has by itself.
        """

    def multiply(self, x: Tensor, x_scales: Tensor | None = None) -> Tensor:
        """The batch-invariant product. `x_scales` [rows, blocks] multiplies each 128 columns of `x`."""

    def multiply_gated(self, x: Tensor, keep_halves: bool) -> tuple[Tensor, Tensor | None] | None:
        """`activate` of the product, and the product if asked for. None if no one kernel does both."""

    def score(self, x: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's `multiply(x)[row, max(ids[row], 0)]`, and `guard_factor` of its L2 norm."""

    def rescore(
        self, x: Tensor, scores: Tensor, floors: Tensor, reach: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Put `multiply(x)` in place of each score that is not below its row's floor.

        With `reach`, a pair of [rows] and [out], a score counts as higher by the product of the two.
        """


@dataclass
class Linear:
    pieces: list[Matrix]
    """Stacked along `out`. Several only where a checkpoint stores fused parts in different formats."""
    invariant: bool
    placement: Placement

    def add_norm(
        self, ops: Ops, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """`ops.add_norm`, where the norm is this matrix's input."""
        return ops.add_norm(residual, update, weight, eps)

    def __call__(self, x: Tensor, sizes: Sequence[int] = ()) -> Tensor:
        self.placement.calls += 1
        products = [piece.multiply(x) if self.invariant else piece.vendor(x, sizes) for piece in self.pieces]
        return products[0] if len(products) == 1 else torch.cat(products, dim=1)

    def gated(
        self, x: Tensor, ops: Ops, activation: str, keep_halves: bool, sizes: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor | None]:
        """`activate` of the product, and the product itself at least where `keep_halves` asks for it."""
        if self.invariant and (fused := self.pieces[0].multiply_gated(x, keep_halves)):
            self.placement.calls += 1
            return fused
        halves = self(x, sizes)
        return ops.activate(halves, activation), halves
