"""Simulates products with rounded inputs. Torch does the rounding, so their speed is not a server's."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gates.engines.native.linear import Linear, Matrix
from gates.engines.native.mixture import ExpertLinear
from gates.engines.native.ops import Ops
from gates.engines.native.stacks import Stack
from gates.engines.protocols import Placement
from gates.engines.rounding import FP8_FORMATS
from gates.formats.base import BLOCK, SLAB_WEIGHTS, join_rows
from gates.formats.inputs import UNROUNDED, InputScheme
from gates.kernels.contract import Route


class RoundedLinear(Linear):
    """A `Linear` that quantizes its input, multiplies the exact codes, and applies their scales in fp32."""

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
        self._block_scales = invariant and set(placement.format.split("+")) <= FP8_FORMATS
        self._unbiased = [copy.copy(piece) for piece in pieces]  # they share the weights
        for piece in self._unbiased:
            piece.bias = None

    def __call__(self, x: Tensor, sizes: Sequence[int] = ()) -> Tensor:
        self.placement.calls += 1
        products = {scheme: self._whole(scheme, x, sizes) for scheme in dict(self._parts)}
        if len(products) == 1:
            return products.popitem()[1]
        widths = [size for _, size in self._parts]
        return torch.cat(
            [products[scheme].split(widths, 1)[i] for i, (scheme, _) in enumerate(self._parts)], 1
        )

    def gated(
        self, x: Tensor, ops: Ops, activation: str, keep_halves: bool, sizes: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor | None]:
        halves = self(x, sizes)
        return ops.activate(halves, activation), halves

    def _whole(self, scheme: InputScheme, x: Tensor, sizes: Sequence[int]) -> Tensor:
        products = []
        for piece, unbiased in zip(self.pieces, self._unbiased, strict=True):
            product = self._product(unbiased, scheme, x, sizes)
            products.append(product if piece.bias is None else product + piece.bias)
        return products[0] if len(products) == 1 else torch.cat(products, dim=1)

    def _product(self, matrix: Matrix, scheme: InputScheme, x: Tensor, sizes: Sequence[int]) -> Tensor:
        multiply = matrix.multiply if self.invariant else partial(matrix.vendor, sizes=sizes)
        if scheme == UNROUNDED:
            return multiply(x)
        if not scheme.grouped:
            codes, scales = scheme.quantize(x)
            return multiply(codes) * scales
        if self._block_scales and scheme.group == BLOCK:
            return matrix.multiply(*scheme.quantize(x))
        values = scheme.round(x)
        return multiply(values.bfloat16() if x.is_cuda else values)


class _ExpertGroup(NamedTuple):
    """Experts whose input schemes are equal but for their static scales."""

    scheme: InputScheme
    members: Tensor  # [experts] bool
    scales: Tensor | None  # [experts, 1] fp32, where they differ


def _expert_groups(schemes: Sequence[InputScheme], device: torch.device) -> list[_ExpertGroup]:
    kinds = [each if each.scale is None else replace(each, scale=1.0) for each in schemes]
    groups = []
    for kind in dict.fromkeys(kinds):
        members = [each == kind for each in kinds]
        scheme, *others = {each for each, member in zip(schemes, members, strict=True) if member}
        scales = torch.tensor([[each.scale or 1.0] for each in schemes], device=device) if others else None
        groups.append(_ExpertGroup(scheme, torch.tensor(members, device=device), scales))
    return groups


class RoundedExperts(ExpertLinear):
    """`RoundedLinear` for experts. A choice's scale is looked up on the device."""

    rounds = True

    def __init__(
        self,
        stack: Stack,
        invariant: bool,
        placement: Placement,
        schemes: Sequence[InputScheme],
        device: torch.device,
    ) -> None:
        """`schemes` has that of each module, expert by expert."""
        super().__init__(stack, invariant, placement)
        count = len(schemes) // len(stack)
        parts = dict.fromkeys(tuple(schemes[part::count]) for part in range(count))
        self._parts = [_expert_groups(part, device) for part in parts]  # two only where gates and ups differ

    def __call__(self, x: Tensor, route: Route) -> Tensor:
        self.placement.calls += 1
        products = [self._whole(groups, x, route) for groups in self._parts]
        if len(products) == 1:
            return products[0]
        return torch.cat([each.chunk(2, 1)[half] for half, each in enumerate(products)], 1)

    def _whole(self, groups: list[_ExpertGroup], x: Tensor, route: Route) -> Tensor:
        products = self._product(groups[0], x, route)
        for group in groups[1:]:
            taken = group.members[route.experts.flatten(), None]
            products = torch.where(taken, self._product(group, x, route), products)
        return products

    def _product(self, group: _ExpertGroup, x: Tensor, route: Route) -> Tensor:
        multiply, scheme = self.stack.multiply if self.invariant else self.stack.vendor, group.scheme
        if scheme == UNROUNDED:
            return multiply(x, route)
        if group.scales is not None:
            scales = group.scales[route.experts.flatten()]
            rows, step = x.repeat_interleave(len(scales) // len(x), 0), max(1, SLAB_WEIGHTS // x.shape[1])
            slabs = zip(rows.split(step), scales.split(step), strict=True)  # so that temporaries stay small
            return multiply(join_rows([scheme.quantize(*slab)[0] for slab in slabs]), route).mul_(scales)
        if not scheme.grouped:
            codes, scales = scheme.quantize(x)
            return multiply(codes, route).unflatten(0, (len(x), -1)).mul_(scales[:, None]).flatten(0, 1)
        if x.is_cuda and self.placement.format in FP8_FORMATS and scheme.group == BLOCK:
            codes, scales = scheme.quantize(x)
            return self.stack.multiply(codes, route, scales)
        values = scheme.round(x)
        return multiply(values.bfloat16() if x.is_cuda else values, route)
