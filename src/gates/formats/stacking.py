"""A layer's experts, quantized and packed together: one by one, each would cost dozens of launches."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gates.formats.base import BLOCK, SLAB_WEIGHTS, Weight, join_rows, pad
from gates.formats.bf16 import Bf16, values_of
from gates.formats.lossless12 import GROUP, Lossless12
from gates.formats.nvfp4 import Nvfp4
from gates.formats.packing import TILE, UNIT, Packed, Parts
from gates.formats.tile_fp8 import TileFp8


@dataclass(frozen=True, eq=False)
class Fp32(Weight):
    """The values of experts that no other reader can take together."""

    name = "fp32"
    bits = 32
    error = 0

    values: Tensor  # [out, in] fp32

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        return cls(weight.float())

    def dequantize(self) -> Tensor:
        return self.values


def quantize_each(format: type[Weight], sources: Sequence[Weight]) -> Iterator[list[Weight]]:
    """The codes that `quantize_slabs` gives each of these matrices, which have one shape."""
    count = SLAB_WEIGHTS // math.prod(sources[0].shape)
    if count < 2 or not format.has_kernel:
        yield from (format.quantize_slabs(values_of(source)) for source in sources)
        return
    for start in range(0, len(sources), count):
        values = torch.stack([values_of(source) for source in sources[start : start + count]])
        yield from ([each] for each in _quantize_together(format, values))


def _quantize_together(format: type[Weight], values: Tensor) -> Iterable[Weight]:
    """[matrices, out, in]. Most formats treat each row by itself."""
    count, rows, columns = values.shape
    if format is Nvfp4:
        amax = values.abs().amax((1, 2)).repeat_interleave(rows)[:, None]
        pieces = _split(Nvfp4.quantize_within(values.flatten(0, 1), amax), rows)
        return (replace(each, tensor_scale=each.tensor_scale[0, 0]) for each in pieces)
    if format is TileFp8:
        tiled = TileFp8.quantize(F.pad(values, (0, 0, 0, -rows % BLOCK)).flatten(0, 1))
        return map(TileFp8, tiled.codes.unflatten(0, (count, -1))[:, :rows], tiled.scales.chunk(count))
    if format is Lossless12:
        whole, groups = Lossless12.quantize(values.flatten(0, 1)), rows * -(-columns // GROUP)
        sizes = (whole.dropped // groups).bincount(minlength=count).tolist()
        planes = (each.split(rows) for each in (whole.low, whole.nibbles, whole.bases))
        return map(Lossless12, *planes, (whole.dropped % groups).split(sizes), whole.group_drops.split(sizes))
    return _split(format.quantize(values.flatten(0, 1)), rows)


def _split(weight: Weight, rows: int) -> list[Any]:
    """Views of so many rows each, of a weight whose tensors all go by row."""
    fields = {
        name: value.split(rows) if isinstance(value, Tensor) else _split(value, rows)
        for name, value in vars(weight).items()
        if isinstance(value, Tensor | Weight)
    }
    return [
        replace(weight, **dict(zip(fields, each, strict=True))) for each in zip(*fields.values(), strict=True)
    ]


def can_stack(parts: Parts) -> bool:
    """Whether one reader takes all these parts of experts."""
    return parts[0][0].has_kernel and len({(part[0].name, part[0].reader) for part in parts}) == 1


def pack_stack(experts: Sequence[Parts]) -> Packed:
    """One expert after another, each padded to whole tiles. They have one part each, or a gate and an up."""
    first = experts[0][0][0]
    if isinstance(first, Bf16 | Fp32):
        slabs: list[Any] = [slab for parts in experts for part in parts for slab in part]
        return Packed(pad(join_rows([slab.values for slab in slabs]), columns=UNIT))
    sides = [_joined([slab for part in side for slab in part]) for side in zip(*experts, strict=True)]
    height = TILE // len(sides)

    def stack(plane: Callable[[Any], Tensor]) -> Tensor:
        planes = [join_rows(list(map(plane, side))).unflatten(0, (len(experts), -1)) for side in sides]
        if below := -planes[0].shape[1] % height:
            planes = [F.pad(each, (0, 0, 0, below)) for each in planes]
        return torch.stack([each.unflatten(1, (-1, height)) for each in planes], dim=2).flatten(0, 3)

    packed = first.pack(stack)
    return packed._replace(data=packed.data.contiguous())


def _joined(slabs: list[Weight]) -> list[Weight]:
    """The same rows in as few slabs as the format allows."""
    first = slabs[0]
    if isinstance(first, TileFp8):  # a tile cannot hold rows of two experts
        return slabs
    changed: dict[str, Any] = {}
    for name, value in vars(first).items():
        if not isinstance(value, Tensor | Weight):
            continue
        values = [getattr(slab, name) for slab in slabs]
        if isinstance(value, Weight):
            (changed[name],) = _joined(values)
            continue
        if isinstance(first, Nvfp4) and name == "tensor_scale":
            values = [each.expand(slab.shape[0], 1) for each, slab in zip(values, slabs, strict=True)]
        if isinstance(first, Lossless12) and name == "dropped":
            starts = accumulate((slab.shape[0] * -(-slab.shape[1] // GROUP) for slab in slabs), initial=0)
            values = [each + start for each, start in zip(values, starts, strict=False)]
        changed[name] = join_rows(values)
    return [replace(first, **changed)]
