"""The ways in which safetensors files hold one matrix: its tensors on disk, both ways."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from gates.checkpoint.tensors import FLOATS, Expected
from gates.formats.base import BLOCK, E4M3_MAX, Weight, spread
from gates.formats.bf16 import Bf16, Dequantized
from gates.formats.block_fp8 import BlockFp8
from gates.formats.nvfp4 import E2M1_MAX, GROUP, Nvfp4
from gates.formats.row_fp8 import RowFp8
from gates.formats.tile_fp8 import TileFp8

_ONE_VALUE = ((), (1,), (1, 1))

Shape = tuple[int, int]
W = TypeVar("W", bound=Weight)


class Layout(Protocol):
    """A matrix's tensors go by their names within its module, such as `weight_scale`."""

    @property
    def format(self) -> type[Weight]: ...

    @property
    def label(self) -> str: ...

    def tensors(self, shape: Shape) -> dict[str, Expected]: ...

    def read(self, stored: Mapping[str, Tensor], shape: Shape) -> Weight:
        """Raises `BadScale` for a scale that is negative or makes weights infinite."""

    def write(self, weight: Weight) -> dict[str, Tensor]:
        """The weight's own codes and scales. Raises `ValueError` where the layout cannot hold them."""


class BadScale(ValueError):
    """Names the tensor, less its module."""


def _check_scale(scale: Tensor, largest_code: float, name: str) -> Tensor:
    if not ((scale >= 0) & (scale * largest_code).isfinite()).all():
        raise BadScale(name)
    return scale


def _held(weight: Weight, layout: Layout, *formats: type[W]) -> W:
    if not isinstance(weight, formats) or weight.label != layout.label:
        raise ValueError(f"{layout} cannot hold the codes of this {weight.label} matrix.")
    return weight


@dataclass(frozen=True)
class Plain:
    format = Bf16
    label = Bf16.name

    def tensors(self, shape: Shape) -> dict[str, Expected]:
        return {"weight": Expected(FLOATS, (shape,))}

    def read(self, stored: Mapping[str, Tensor], shape: Shape) -> Weight:
        return Bf16(stored["weight"].bfloat16())

    def write(self, weight: Weight) -> dict[str, Tensor]:
        return {"weight": _held(weight, self, Bf16).values}


@dataclass(frozen=True)
class Fp8:
    """E4M3 codes, multiplied by one scale for each tile. The last tiles may be short."""

    scale: str
    tile_rows: int | None = None
    """None is all of them, here and below."""
    tile_columns: int | None = None

    @property
    def format(self) -> type[Weight]:
        if self.tile_columns is None:
            return RowFp8
        tile = self.tile_rows, self.tile_columns
        return BlockFp8 if tile == (1, BLOCK) else TileFp8 if tile == (BLOCK, BLOCK) else Dequantized

    @property
    def label(self) -> str:
        return f"fp8_{self.tile_rows}x{self.tile_columns}" if self.format is Dequantized else self.format.name

    def tensors(self, shape: Shape) -> dict[str, Expected]:
        grid = self._grid(shape)
        shapes: tuple[tuple[int, ...], ...] = (grid,)
        if self.tile_columns is None:
            shapes = (grid, grid[:1]) if self.tile_rows else _ONE_VALUE
        return {"weight": Expected(("F8_E4M3",), (shape,)), self.scale: Expected(FLOATS, shapes)}

    def read(self, stored: Mapping[str, Tensor], shape: Shape) -> Weight:
        codes = stored["weight"]
        scales = _check_scale(stored[self.scale].float(), E4M3_MAX, self.scale).reshape(self._grid(shape))
        if self.tile_rows is None or self.tile_columns is None:
            return RowFp8(codes, scales.expand(shape[0], 1).contiguous())
        if self.format is BlockFp8:
            return BlockFp8(codes, scales)
        if self.format is TileFp8:
            return TileFp8(codes, scales)
        rows, columns = shape
        by_row = spread(scales.T, rows, min(self.tile_rows, rows)).T
        values = codes.float() * spread(by_row, columns, min(self.tile_columns, columns))
        return Dequantized(values.bfloat16(), self.label, codes.nbytes + stored[self.scale].nbytes)

    def write(self, weight: Weight) -> dict[str, Tensor]:
        held: Any = _held(weight, self, RowFp8, BlockFp8, TileFp8)
        if self.tile_rows is None and (held.scales != held.scales[0]).any():
            raise ValueError(f"{self} has one scale, and this matrix's rows have several.")
        return {"weight": held.codes, self.scale: held.scales if self.tile_rows else held.scales[0, 0]}

    def _grid(self, shape: Shape) -> Shape:
        rows, columns = shape
        return -(-rows // (self.tile_rows or rows)), -(-columns // (self.tile_columns or columns))


@dataclass(frozen=True)
class Fp4:
    """NVFP4. Its two makers differ in names, and in whether the tensor's scale multiplies or divides."""

    codes: str
    tensor_scale: str
    divides: bool
    format = Nvfp4
    label = Nvfp4.name

    def tensors(self, shape: Shape) -> dict[str, Expected]:
        rows, columns = shape
        return {
            self.codes: Expected(("U8",), ((rows, -(-columns // 2)),)),
            "weight_scale": Expected(("F8_E4M3",), ((rows, -(-columns // GROUP)),)),
            self.tensor_scale: Expected(FLOATS, _ONE_VALUE),
        }

    def read(self, stored: Mapping[str, Tensor], shape: Shape) -> Weight:
        scale = stored[self.tensor_scale].float().reshape(())
        scale = torch.ones_like(scale) / scale if self.divides else scale
        _check_scale(scale, E2M1_MAX * E4M3_MAX, self.tensor_scale)
        _check_scale(stored["weight_scale"].float(), E2M1_MAX, "weight_scale")
        return Nvfp4(stored[self.codes], stored["weight_scale"], scale, shape[1])

    def write(self, weight: Weight) -> dict[str, Tensor]:
        """A divisor is a reciprocal, so a scale that was not read from one may move by a rounding."""
        held = _held(weight, self, Nvfp4)
        scale = held.tensor_scale.reciprocal().reshape(1) if self.divides else held.tensor_scale
        return {self.codes: held.codes, "weight_scale": held.scales, self.tensor_scale: scale}
