"""Launches `fp8.cu`, on a packed matrix or on a layer's packed experts."""

import torch
from torch import Tensor
from triton import cdiv

from gates.formats.packing import tile_count
from gates.kernels.fp8_rows import Fp8Rows
from gates.kernels.linear import READERS, PackedWeights, constants
from gates.kernels.nvrtc import HOPPER, launch, load_kernel, multiprocessors
from gates.kernels.tiling import fp8_experts_tiling_for, fp8_tiling_for

SOURCES = (*READERS, "hopper.cuh", "outputs.cuh", "fp8.cu")


def multiply(weights: PackedWeights, bias: Tensor | None, x: Fp8Rows, prefill: bool = False) -> Tensor:
    """A row has the same bits in any batch. `prefill` gives it others, which are quicker for many rows."""
    products = x.scales.new_empty(x.rows, weights.out)
    _launch(weights, bias, x, prefill, products, None)
    return products


def multiply_gated(
    weights: PackedWeights, bias: Tensor | None, x: Fp8Rows, prefill: bool = False, keep_halves: bool = False
) -> tuple[Tensor, Tensor | None]:
    halves = x.scales.new_empty(x.rows, weights.out) if keep_halves else None
    activated = x.scales.new_empty(x.rows, weights.out // 2, dtype=torch.bfloat16)
    _launch(weights, bias, x, prefill, halves, activated)
    return activated, halves


def _launch(
    weights: PackedWeights, bias: Tensor | None, x: Fp8Rows, prefill: bool, *outputs: Tensor | None
) -> None:
    shape = weights.out, weights.columns
    tiling = fp8_experts_tiling_for(x.groups.size) if x.groups else fp8_tiling_for(*shape, x.rows, prefill)
    defined = constants(weights.reader, *shape, weights.gated, tiling, x.grouped)
    tiles = tile_count(weights.out, weights.gated is not None)
    jobs = cdiv(tiles, tiling.tiles) * cdiv(x.places, tiling.rows)
    room = multiprocessors(x.codes.device) * tiling.resident_blocks
    blocks = jobs * tiling.splits if tiling.splits > 1 else min(jobs, room)
    route = x.groups[:2] if x.groups else (None, None)
    arguments = (*weights.packed, bias, x.codes, x.scales, x.places, x.rows, *route, *outputs)
    kernel = load_kernel("fp8", SOURCES, defined, HOPPER)
    launch(kernel, blocks, tiling.threads, *arguments, overlap=True, shared_bytes=tiling.shared_bytes)
