"""The ways in which safetensors files hold one matrix: its tensors on disk, both ways."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from gates.checkpoint.tensors import FLOATS, Expected
from gates.formats.base import BLOCK, E4M3_MAX, Weight, spread
from gates.formats.bf16 import Bf16, Dequantized
from gates.formats.block_fp8 import BlockFp8
from gates.formats.mxfp4 import GROUP as MX_GROUP
from gates.formats.mxfp4 import Mxfp4
from gates.formats.nvfp4 import E2M1_MAX, GROUP, Nvfp4
from gates.formats.row_fp8 import RowFp8
from gates.formats.tile_fp8 import TileFp8

ONE_VALUE = ((), (1,), (1, 1))
CODES = ("weight", "weight_packed", "qweight")
"""A matrix has one of these tensors, whatever its layout."""

Shape = tuple[int, int]
W = TypeVar("W", bound=Weight)


class Form(NamedTuple):
    """The format in which a stored matrix runs, and its bits per weight."""

    label: str
    bits: float
    dequantized: bool = False


class Layout(Protocol):
    """A matrix's tensors go by their names within its module, such as `weight_scale`."""

    def form(self, columns: int) -> Form: ...

    def shape_of(self, codes: Shape) -> Shape:
        """The largest matrix whose codes have this shape on disk."""

    def tensors(self, shape: Shape) -> dict[str, Expected]: ...

    def read(self, stored: Mapping[str, Tensor], shape: Shape) -> Weight:
        """Raises `BadTensor` for values that no maker writes, such as a scale that makes weights infinite."""

    def write(self, weight: Weight) -> dict[str, Tensor]:
        """The weight's own codes and scales. Raises `ValueError` where the layout cannot hold them."""


class BadTensor(ValueError):
    """Holds the tensor's name, less its module, and what is wrong with it."""


def check_scale(scale: Tensor, largest_code: float, name: str) -> Tensor:
    if not ((scale >= 0) & (scale * largest_code).isfinite()).all():
        raise BadTensor(name, "holds a scale that is negative or makes weights infinite")
    return scale


def _checked(weight: Weight, layout: Layout, *formats: type[W]) -> W:
    if not isinstance(weight, formats) or weight.label != layout.form(weight.shape[1]).label:
        raise ValueError(f"{layout} cannot hold the codes of this {weight.label} matrix.")
    return weight


@dataclass(frozen=True)
class Plain:
    def form(self, columns: int) -> Form:
        return Form(Bf16.name, Bf16.bits)

    def shape_of(self, codes: Shape) -> Shape:
        return codes

    def tensors(self, shape: Shape) -> dict[str, Expected]:
        return {"weight": Expected(FLOATS, (shape,))}

    def read(self, stored: Mapping[str, Tensor], shape: Shape) -> Weight:
        return Bf16(stored["weight"].bfloat16())

    def write(self, weight: Weight) -> dict[str, Tensor]:
        return {"weight": _checked(weight, self, Bf16).values}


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

    def form(self, columns: int) -> Form:
        return Form(self.label, self.format.bits, self.format is Dequantized)

    def shape_of(self, codes: Shape) -> Shape:
        return codes

    def tensors(self, shape: Shape) -> dict[str, Expected]:
        grid = self._grid(shape)
        shapes: tuple[tuple[int, ...], ...] = (grid,)
        if self.tile_columns is None:
            shapes = (grid, grid[:1]) if self.tile_rows else ONE_VALUE
        return {"weight": Expected(("F8_E4M3",), (shape,)), self.scale: Expected(FLOATS, shapes)}

    def read(self, stored: Mapping[str, Tensor], shape: Shape) -> Weight:
        codes = stored["weight"]
        scales = check_scale(stored[self.scale].float(), E4M3_MAX, self.scale).reshape(self._grid(shape))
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
        checked: Any = _checked(weight, self, RowFp8, BlockFp8, TileFp8)
        if self.tile_rows is None and (checked.scales != checked.scales[0]).any():
            raise ValueError(f"{self} has one scale, and this matrix's rows have several.")
        return {
            "weight": checked.codes,
            self.scale: checked.scales if self.tile_rows else checked.scales[0, 0],
        }

    def _grid(self, shape: Shape) -> Shape:
        rows, columns = shape
        return -(-rows // (self.tile_rows or rows)), -(-columns // (self.tile_columns or columns))


@dataclass(frozen=True)
class Fp4:
    """NVFP4. Its two makers differ in names, and in whether the tensor's scale multiplies or divides."""

    codes: str
    tensor_scale: str
    divides: bool

    def form(self, columns: int) -> Form:
        return Form(Nvfp4.name, Nvfp4.bits)

    def shape_of(self, codes: Shape) -> Shape:
        return codes[0], 2 * codes[1]

    def tensors(self, shape: Shape) -> dict[str, Expected]:
        rows, columns = shape
        return {
            self.codes: Expected(("U8",), ((rows, -(-columns // 2)),)),
            "weight_scale": Expected(("F8_E4M3",), ((rows, -(-columns // GROUP)),)),
            self.tensor_scale: Expected(FLOATS, ONE_VALUE),
        }

    def read(self, stored: Mapping[str, Tensor], shape: Shape) -> Weight:
        scale = stored[self.tensor_scale].float().reshape(())
        scale = torch.ones_like(scale) / scale if self.divides else scale
        check_scale(scale, E2M1_MAX * E4M3_MAX, self.tensor_scale)
        check_scale(stored["weight_scale"].float(), E2M1_MAX, "weight_scale")
        return Nvfp4(stored[self.codes], stored["weight_scale"], scale, shape[1])

    def write(self, weight: Weight) -> dict[str, Tensor]:
        """A divisor is a reciprocal, so a scale that was not read from one may move by a rounding."""
        checked = _checked(weight, self, Nvfp4)
        scale = checked.tensor_scale.reciprocal().reshape(1) if self.divides else checked.tensor_scale
        return {self.codes: checked.codes, "weight_scale": checked.scales, self.tensor_scale: scale}


@dataclass(frozen=True)
class Mx:
    """MXFP4. A scale is stored as its exponent."""

    def form(self, columns: int) -> Form:
        return Form(Mxfp4.name, Mxfp4.bits)

    def shape_of(self, codes: Shape) -> Shape:
        return codes[0], 2 * codes[1]

    def tensors(self, shape: Shape) -> dict[str, Expected]:
        rows, columns = shape
        return {
            "weight_packed": Expected(("U8",), ((rows, -(-columns // 2)),)),
            "weight_scale": Expected(("U8",), ((rows, -(-columns // MX_GROUP)),)),
        }

    def read(self, stored: Mapping[str, Tensor], shape: Shape) -> Weight:
        check_scale(torch.exp2(stored["weight_scale"].max().float() - 127), E2M1_MAX, "weight_scale")
        return Mxfp4(stored["weight_packed"], stored["weight_scale"], shape[1])

    def write(self, weight: Weight) -> dict[str, Tensor]:
        checked = _checked(weight, self, Mxfp4)
        return {"weight_packed": checked.codes, "weight_scale": checked.exponents}
