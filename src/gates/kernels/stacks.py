"""Launches the CUDA C++ kernels on a layer's packed experts."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from gates.formats.packing import Parts, row_count, tile_count
from gates.formats.stacking import pack_stack
from gates.kernels import linear, routing
from gates.kernels.contract import Groups, Route, Routing
from gates.kernels.linear import READERS, constants, operand
from gates.kernels.nvrtc import (
    HOPPER,
    Constants,
    architecture,
    can_overlap,
    launch,
    load_kernel,
    multiprocessors,
)
from gates.kernels.tiling import (
    GROUP_ROWS,
    MOST_WARPS,
    PASS_ROWS,
    Tiling,
    grouped_tiling_for,
    single_tiling_for,
    wide_grouped_tiling_for,
)

SOURCES = {
    "grouped": (*READERS, "multiply.cuh", "outputs.cuh", "grouped.cu"),
    "wide_grouped": (*READERS, "hopper.cuh", "outputs.cuh", "ring.cuh", "wide_grouped.cu"),
    "single": (*READERS, "multiply.cuh", "outputs.cuh", "choose.cuh", "single.cu"),
}


class PackedStack:
    """`gates.engines.native.stacks.Stack` on a GPU."""

    kernel = vendor_kernel = "cuda_mma"

    def __init__(self, experts: Sequence[Parts], gated: str | None = None) -> None:
        """Each expert has one part, or if `gated` names an activation, its gate and its up."""
        first = experts[0][0][0]
        self.reader, self.bits, self.columns = first.reader, first.bits, first.shape[1]
        self.count, self.out, self.gated = len(experts), sum(map(row_count, experts[0])), gated
        self.packed = pack_stack(experts)
        self.nbytes = sum(tensor.nbytes for tensor in self.packed if tensor is not None)
        self.device = self.packed.data.device
        self._tiles = tile_count(self.out, gated is not None)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, expert: int) -> Tensor:
        return self._unpacked(range(self.count)[expert], 1)

    def to_bf16(self) -> Tensor:
        return self._unpacked(0, self.count).bfloat16()

    def vendor(self, x: Tensor, route: Route) -> Tensor:
        """`multiply`: torch's products would need the route on the host."""
        return self.multiply(x, route)

    def multiply(self, x: Tensor, route: Route, x_scales: Tensor | None = None) -> Tensor:
        products = x.new_empty(route.experts.numel(), self.out, dtype=torch.float32)
        self._grouped(x, route, x_scales, products, None)
        return products

    def multiply_gated(self, x: Tensor, route: Route) -> Tensor:
        activated = x.new_empty(route.experts.numel(), self.out // 2)
        self._grouped(x, route, None, None, activated)
        return activated

    def mix_single(self, down: Self, x: Tensor, scores: Tensor, rule: Routing) -> tuple[Tensor, Route] | None:
        """The weighted sum of one row's experts, and its route. None where a block cannot hold all ranks."""
        first, second = (
            single_tiling_for(each.bits, each.columns, each.gated is not None, rule.chosen)
            for each in (self, down)
        )
        if rule.chosen * second.warps > MOST_WARPS:
            return None
        defined = routing.constants(self.count, rule.chosen, rule.normalized)
        activated, sums = x.new_empty(rule.chosen, down.columns), scores.new_empty(1, down.out)
        route, scores = routing.empty_route(scores, rule.chosen), scores.contiguous()
        arguments = (scores, operand(x), activated)
        self._launch("single_gate_up", first, defined, rule.chosen * self._tiles, 1, *arguments)
        results = (sums, route.experts, route.weights)
        down._launch(
            "single_down",
            second,
            defined,
            down._tiles,
            rule.chosen,
            scores,
            rule.gains,
            operand(activated),
            *results,
        )
        return sums, route

    def _unpacked(self, first: int, count: int) -> Tensor:
        if self.packed.data.is_floating_point():
            return self.packed.data[first * self.out : (first + count) * self.out, : self.columns]
        return linear.unpack(self, first, count)[:, : self.columns]

    def _grouped(self, x: Tensor, route: Route, x_scales: Tensor | None, *outputs: Tensor | None) -> None:
        assert route.groups
        choices, spans, size = route.groups
        if size > PASS_ROWS:
            self._wide(operand(x), route.groups, x_scales, *outputs)
            return
        tiling = grouped_tiling_for(self.bits, self.columns, size // GROUP_ROWS)
        grid = len(spans) * -(-self._tiles // tiling.tiles)
        arguments = (choices, spans, operand(x), x_scales, len(choices) // len(x), *outputs)
        self._launch("grouped", tiling, (), grid, 1, *arguments, x_scaled=x_scales is not None)

    def _wide(self, x: Tensor, groups: Groups, x_scales: Tensor | None, *outputs: Tensor | None) -> None:
        (choices, spans, size), scaled = groups, x_scales is not None
        tiling = wide_grouped_tiling_for(self.columns, size)
        defined = constants(self.reader, self.out, self.columns, self.gated, tiling, scaled)
        arrange, wide = (
            load_kernel(name, SOURCES["wide_grouped"], defined, HOPPER)
            for name in ("arrange_groups", "wide_grouped")
        )

        arranged = linear.empty_arranged(x, len(spans), tiling, scaled)
        grid = (len(spans) * size // linear.ARRANGED_ROWS, -(-arranged.shape[1] // linear.EAGER_UNITS))
        arguments = (choices, spans, x, x_scales, len(choices) // len(x), arranged)
        launch(arrange, grid, linear.ARRANGING_THREADS, *arguments, overlap=True)

        blocks = min(len(spans) * -(-self._tiles // tiling.tiles), multiprocessors(self.device))
        threads, inputs = 32 * (tiling.tiles + linear.LOADING_WARPS), (*self.packed, choices, spans, arranged)
        launch(wide, blocks, threads, *inputs, *outputs, overlap=True, shared_bytes=tiling.shared_bytes)

    def _launch(
        self,
        name: str,
        tiling: Tiling,
        defined: Constants,
        grid: int,
        teams: int,
        *arguments: Tensor | int | None,
        x_scaled: bool = False,
    ) -> None:
        defined += constants(self.reader, self.out, self.columns, self.gated, tiling, x_scaled)
        kernel = load_kernel(name, SOURCES[name.partition("_")[0]], defined, architecture(self.device))
        threads = 32 * tiling.warps * teams
        launch(kernel, grid, threads, *self.packed, *arguments, overlap=can_overlap(self.device))
