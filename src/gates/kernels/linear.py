"""Launches the CUDA C++ kernels on a packed matrix."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gates.formats.base import pad
from gates.formats.bf16 import Bf16
from gates.formats.packing import TILE, UNIT, Packed, Parts, pack, row_count, tile_count
from gates.kernels.contract import LARGEST_FACTOR, SMALLEST_FACTOR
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
    Fp8Tiling,
    RowTiling,
    Tiling,
    WideTiling,
    row_tiling_for,
    tiling_for,
    unpack_tiling_for,
    wide_tiling_for,
)

READERS = ("threads.cuh", "primitives.cuh", "operands.cuh", "integers.cuh")
SOURCES = {
    "linear": (*READERS, "multiply.cuh", "outputs.cuh", "linear.cu"),
    "wide": (*READERS, "hopper.cuh", "outputs.cuh", "ring.cuh", "wide.cu"),
    "one_row": (*READERS, "hopper.cuh", "outputs.cuh", "one_row.cu"),
    "score": (*READERS, "multiply.cuh", "rescore.cu"),
    "rescore": (*READERS, "multiply.cuh", "rescore.cu"),
    "unpack": (*READERS, "unpack.cu"),
    "gather": (*READERS, "unpack.cu"),
}
ALIGNMENT = 256  # bytes: cuBLAS picks its method, and so its bits, by the alignment up to this
UNPACKING_WARPS = 8  # in a block

# As `ring.cuh` and `wide.cu` have them.
ARRANGED_ROWS, EAGER_UNITS, ARRANGING_THREADS = 32, 8, 256
LOADING_WARPS = 4
SCALES_BYTES = 1024


def constants(
    reader: str,
    out: int,
    columns: int,
    gated: str | None,
    tiling: Tiling | RowTiling | WideTiling | Fp8Tiling,
    x_scaled: bool,
    all_bf16: bool = False,
) -> Constants:
    return (
        ("FORMAT", reader),
        ("OUT", out),
        ("IN", columns),
        ("GATED", int(gated is not None)),
        ("ACTIVATION", gated or "silu"),
        ("X_SCALED", int(x_scaled)),
        ("ALL_BF16", int(all_bf16)),
        ("SMALLEST_FACTOR", f"{SMALLEST_FACTOR}f"),
        ("LARGEST_FACTOR", f"{LARGEST_FACTOR}f"),
        *zip(map(str.upper, tiling._fields), tiling, strict=True),
    )


class PackedWeights(Protocol):
    """A `PackedMatrix`, or the `PackedStack` of a layer's experts."""

    packed: Packed
    reader: str
    out: int
    columns: int
    gated: str | None


class _Outputs(NamedTuple):
    """As in `outputs.cuh`. The bias has the type of the products."""

    bias: Tensor | None
    products: Tensor | None
    activated: Tensor | None = None

    @property
    def all_bf16(self) -> bool:
        return self.products is not None and self.products.dtype == torch.bfloat16


class PackedMatrix:
    """`gates.engines.native.linear.Matrix` on a GPU. It keeps no wider copy of its weights."""

    kernel = "cuda_mma"

    def __init__(self, parts: Parts, bias: Tensor | None = None, gated: str | None = None) -> None:
        """`gated` is the activation of a gate and its up: `silu` or `gelu_tanh`."""
        self.format, self.columns = parts[0][0].name, parts[0][0].shape[1]
        self.reader = parts[0][0].reader
        self.out = sum(map(row_count, parts))
        self.packed, self.bias, self.gated = pack(parts, gated is not None), bias, gated
        self.nbytes = sum(tensor.nbytes for tensor in self.packed if tensor is not None)
        self.vendor_kernel = "cublas" if self.format == Bf16.name else "unpack+cublas"
        self._tiles = tile_count(self.out, gated is not None)
        data = self.packed.data
        self._unit_bytes = data[0, 0].nbytes if data.ndim == 3 else TILE * UNIT * data.itemsize
        scale_share = self.nbytes / data.nbytes - 1
        self._row_tiling = row_tiling_for(self._unit_bytes, scale_share, self.out, self.columns)
        self.device = data.device

    def to_bf16(self) -> Tensor:
        return self._unpacked()[:, : self.columns]

    def rows(self, ids: Tensor) -> Tensor:
        rows = ids.new_empty(len(ids), self.columns, dtype=torch.float32)
        # One block reads each row, so it gets the many warps of a matrix of one row.
        self._launch(
            "gather", tiling_for(self.format, 1, self.columns, rows=1), len(ids), ids.contiguous(), rows
        )
        return rows

    def vendor(self, x: Tensor, sizes: Sequence[int] = ()) -> Tensor:
        x, matrix, runs = pad(x, columns=UNIT), self._unpacked().T, list(sizes or [len(x)])
        products = x.new_empty(len(x), self.out, dtype=torch.float32)
        for rows, target in zip(x.split(runs), products.split(runs), strict=True):
            if (rows.data_ptr() | target.data_ptr()) % ALIGNMENT:
                target.copy_(torch.mm(rows.clone(), matrix, out_dtype=torch.float32))
            else:
                torch.mm(rows, matrix, out_dtype=torch.float32, out=target)
        return products if self.bias is None else products.add_(self.bias)

    def multiply(self, x: Tensor, x_scales: Tensor | None = None) -> Tensor:
        products = x.new_empty(len(x), self.out, dtype=torch.float32)
        self._linear(x, x_scales, _Outputs(self.bias, products))
        return products

    def multiply_bf16(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`multiply` with this bf16 bias, rounded to bf16 at the end, as torch's own linear layers are."""
        if bias is not None and bias.dtype != torch.bfloat16:
            raise TypeError(f"bf16 products take a bf16 bias, not {bias.dtype}.")
        products = x.new_empty(len(x), self.out)
        self._linear(x, None, _Outputs(bias, products))
        return products

    def multiply_gated(self, x: Tensor, keep_halves: bool) -> tuple[Tensor, Tensor | None] | None:
        if not self.gated:
            return None
        halves = x.new_empty(len(x), self.out, dtype=torch.float32) if keep_halves else None
        activated = x.new_empty(len(x), self.out // 2)
        self._linear(x, None, _Outputs(self.bias, halves, activated))
        return activated, halves

    def score(self, x: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        scores, norms = x.new_empty(2, len(x), dtype=torch.float32)
        self._launch("score", self._one_tile_tiling(), len(x), operand(x), ids, scores, norms)
        return scores, norms

    def rescore(
        self, x: Tensor, scores: Tensor, floors: Tensor, reach: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        tiling = self._one_tile_tiling()
        grid = (-(-self._tiles // (2 * tiling.warps)), -(-len(x) // GROUP_ROWS))
        self._launch("rescore", tiling, grid, operand(x), len(x), scores, floors, *(reach or (None, None)))
        return scores

    def _one_tile_tiling(self) -> Tiling:
        return tiling_for(self.format, self.out, self.columns, rows=1)

    def _unpacked(self) -> Tensor:
        """[out, in] bf16, padded to whole units."""
        if self.format == Bf16.name:
            return self.packed.data
        return unpack(self)

    def _linear(self, x: Tensor, x_scales: Tensor | None, outputs: _Outputs) -> None:
        wide = wide_tiling_for(self.out, self.columns, len(x), multiprocessors(self.device))
        if wide and architecture(self.device) == HOPPER:
            self._wide(wide, operand(x), x_scales, outputs)
            return
        if self._row_tiling and len(x) == 1 and x_scales is None and architecture(self.device) == HOPPER:
            self._one_row(self._row_tiling, operand(x), outputs)
            return
        tiling = tiling_for(self.format, self.out, self.columns, len(x))
        grid = -(-self._tiles // tiling.tiles) * -(-len(x) // (tiling.groups * GROUP_ROWS))
        arguments = (outputs.bias, operand(x), x_scales, len(x), outputs.products, outputs.activated)
        scaled = x_scales is not None
        self._launch("linear", tiling, grid, *arguments, x_scaled=scaled, all_bf16=outputs.all_bf16)

    def _one_row(self, tiling: RowTiling, x: Tensor, outputs: _Outputs) -> None:
        defined = constants(self.reader, self.out, self.columns, self.gated, tiling, False, outputs.all_bf16)
        kernel, warps = (
            load_kernel("one_row", SOURCES["one_row"], defined, HOPPER),
            tiling.warps // tiling.ranges,
        )
        rings = tiling.staged * warps * tiling.stages * tiling.depth * self._unit_bytes
        arguments = (*self.packed, outputs.bias, x, outputs.products, outputs.activated)
        launch(kernel, self._tiles, 32 * warps, *arguments, overlap=True, shared_bytes=rings)

    def _wide(self, tiling: WideTiling, x: Tensor, x_scales: Tensor | None, outputs: _Outputs) -> None:
        scaled, passes, units = x_scales is not None, -(-len(x) // tiling.rows), x.shape[1] // UNIT
        defined = constants(self.reader, self.out, self.columns, self.gated, tiling, scaled, outputs.all_bf16)
        arrange, wide = (load_kernel(name, SOURCES["wide"], defined, HOPPER) for name in ("arrange", "wide"))

        arranged = empty_arranged(x, passes, tiling, scaled)
        grid = (passes * tiling.rows // ARRANGED_ROWS, -(-units // EAGER_UNITS) if tiling.eager else units)
        launch(arrange, grid, ARRANGING_THREADS, x, x_scales, len(x), arranged, overlap=True)

        jobs = -(-self._tiles // tiling.tiles) * passes
        blocks = min(jobs, multiprocessors(self.device) // tiling.splits) * tiling.splits
        threads = 32 * (tiling.tiles + LOADING_WARPS)
        arguments = (*self.packed, outputs.bias, arranged, len(x), outputs.products, outputs.activated)
        launch(wide, blocks, threads, *arguments, overlap=True, shared_bytes=tiling.shared_bytes)

    def _launch(
        self,
        name: str,
        tiling: Tiling,
        grid: int | tuple[int, int],
        *arguments: Tensor | int | None,
        x_scaled: bool = False,
        all_bf16: bool = False,
    ) -> None:
        defined = constants(self.reader, self.out, self.columns, self.gated, tiling, x_scaled, all_bf16)
        kernel = load_kernel(name, SOURCES[name], defined, architecture(self.device))
        overlap = name != "gather" and can_overlap(self.device)  # which never waits, so must not start early
        launch(kernel, grid, 32 * tiling.warps, *self.packed, *arguments, overlap=overlap)


def unpack(weights: PackedWeights, first_expert: int = 0, experts: int = 1) -> Tensor:
    """[experts × out, in] bf16, padded to whole units."""
    device, tiling = weights.packed.data.device, unpack_tiling_for(weights.columns)
    width = -(-weights.columns // UNIT) * UNIT
    values = torch.empty(experts * weights.out, width, dtype=torch.bfloat16, device=device)
    defined = constants(weights.reader, weights.out, weights.columns, weights.gated, tiling, False)
    blocks = -(-tile_count(weights.out, weights.gated is not None) * tiling.warps // UNPACKING_WARPS)
    with torch.cuda.device(device):
        kernel = load_kernel("unpack", SOURCES["unpack"], defined, architecture(device))
        launch(kernel, (blocks, experts), 32 * UNPACKING_WARPS, *weights.packed, first_expert, values)
    return values


def empty_arranged(x: Tensor, passes: int, tiling: WideTiling, scaled: bool) -> Tensor:
    slot_bytes = tiling.rows * UNIT * x.itemsize + scaled * SCALES_BYTES
    return x.new_empty(passes, x.shape[1] // UNIT, slot_bytes, dtype=torch.uint8)


def operand(x: Tensor) -> Tensor:
    if x.dtype != torch.bfloat16:
        raise TypeError(f"The kernels take bf16 activations, not {x.dtype}.")
    return pad(x, columns=UNIT).contiguous()
