"""A role's matrix whose input is rounded first. Torch does the rounding, so its speed is not a server's."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from gates.engines.native.linear import Linear, Matrix
from gates.engines.native.ops import Ops
from gates.engines.protocols import Placement
from gates.formats.base import BLOCK
from gates.formats.inputs import UNROUNDED, InputScheme

# The formats whose kernels take a scale for each 128 columns of the input.
_TAKE_BLOCK_SCALES = {"row_fp8", "block_fp8", "tile_fp8"}


class RoundedLinear(Linear):
    """It multiplies the exact codes, and applies their scales in fp32."""

    def __init__(
        self,
        pieces: list[Matrix],
        invariant: bool,
        placement: Placement,
        parts: Sequence[tuple[InputScheme, int]],
    ) -> None:
        """`parts` has the scheme and the `out` of each module, such as q, k and v."""
        super().__init__(pieces, invariant, placement)
        self._parts = parts
        self._block_scales = invariant and set(placement.format.split("+")) <= _TAKE_BLOCK_SCALES
        self._unbiased = [copy.copy(piece) for piece in pieces]  # they share the weights
        for piece in self._unbiased:
            piece.bias = None

    def __call__(self, x: Tensor) -> Tensor:
        self.placement.calls += 1
        products = {scheme: self._whole(scheme, x) for scheme in dict(self._parts)}
        if len(products) == 1:
            return products.popitem()[1]
        sizes = [size for _, size in self._parts]
        return torch.cat(
            [products[scheme].split(sizes, 1)[i] for i, (scheme, _) in enumerate(self._parts)], 1
        )

    def gated(self, x: Tensor, ops: Ops, activation: str, keep_halves: bool) -> tuple[Tensor, Tensor | None]:
        halves = self(x)
        return ops.activate(halves, activation), halves

    def _whole(self, scheme: InputScheme, x: Tensor) -> Tensor:
        products = []
        for piece, unbiased in zip(self.pieces, self._unbiased, strict=True):
            product = self._product(unbiased, scheme, x)
            products.append(product if piece.bias is None else product + piece.bias)
        return products[0] if len(products) == 1 else torch.cat(products, dim=1)

    def _product(self, matrix: Matrix, scheme: InputScheme, x: Tensor) -> Tensor:
        multiply = matrix.multiply if self.invariant else matrix.vendor
        if scheme == UNROUNDED:
            return multiply(x)
        if scheme.name != "fp8_group":
            codes, scales = scheme.quantize(x)
            return multiply(codes) * scales
        if self._block_scales and scheme.group == BLOCK:
            return matrix.multiply(*scheme.quantize(x))
        values = scheme.round(x)
        return multiply(values.bfloat16() if x.is_cuda else values)
