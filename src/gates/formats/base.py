"""What all weight formats share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from gates.formats.packing import Packed, StackPlanes

BLOCK = 128
E4M3_MAX = 448.0
SLAB_WEIGHTS = 1 << 25


@dataclass(frozen=True, eq=False)
class Weight(ABC):
    """An [out, in] matrix in one format."""

    name: ClassVar[str]
    bits: ClassVar[float]
    """Per weight, for estimates made before any weight is read."""
    error: ClassVar[float]
    """The most relative L2 that its rounding gives one product."""
    lossless: ClassVar[bool] = False
    has_kernel: ClassVar[bool] = True
    """Without one, it runs from an fp32 copy on every device."""
    fused_rows: ClassVar[int] = 1
    """A part that another follows in one launch must have a multiple of this many rows."""
    source_digest: ClassVar[str | None] = None

    @classmethod
    @abstractmethod
    def quantize(cls, weight: Tensor) -> Self: ...

    @classmethod
    def quantize_slabs(cls, weight: Tensor) -> list[Self]:
        """The same codes as `quantize`, in slabs of rows, so that temporaries stay small."""
        return [cls.quantize(slab) for slab in slabs(weight)]

    @abstractmethod
    def dequantize(self) -> Tensor:
        """[out, in] in fp32."""

    def pack(self, stack: "StackPlanes") -> "Packed":
        """The bytes that its reader takes, of all the slabs in `stack`. They share this one's reader."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, int]:
        """By default that of its first field."""
        return matrix_shape(getattr(self, fields(self)[0].name))

    @property
    def reader(self) -> str:
        """The type in `kernels/` that reads what `pack` gives."""
        return type(self).__name__

    @property
    def label(self) -> str:
        """The format's name in reports."""
        return self.name

    @property
    def nbytes(self) -> int:
        values = (getattr(self, field.name) for field in fields(self))
        return sum(value.nbytes for value in values if isinstance(value, Tensor | Weight))


def matrix_shape(matrix: Tensor) -> tuple[int, int]:
    rows, columns = matrix.shape
    return rows, columns


def slabs(matrix: Tensor) -> tuple[Tensor, ...]:
    """Views of about SLAB_WEIGHTS weights each, cut between tiles."""
    return matrix.split(max(1, SLAB_WEIGHTS // (BLOCK * matrix.shape[1])) * BLOCK)


def join_rows(parts: list[Tensor]) -> Tensor:
    """Stack along `out`. A single contiguous part is not copied."""
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)


def pad(matrix: Tensor, rows: int = 1, columns: int = 1) -> Tensor:
    """Add zeros up to a multiple of `rows` and of `columns`. A matrix that fits is returned as it is."""
    below, right = -matrix.shape[0] % rows, -matrix.shape[1] % columns
    return F.pad(matrix, (0, right, 0, below)) if below or right else matrix


def block_amax(matrix: Tensor, block: int = BLOCK) -> Tensor:
    """[out, in] -> [out, blocks] in fp32. The last block may be short."""
    return pad(matrix.abs(), columns=block).unflatten(1, (-1, block)).amax(2).float()


def spread(scales: Tensor, columns: int, block: int = BLOCK) -> Tensor:
    """[out, blocks] -> [out, columns]: each weight's own scale."""
    return scales.repeat_interleave(block, dim=1)[:, :columns]


def scale_for(amax: Tensor, largest_code: float) -> Tensor:
    # A tensor divisor: given a Python number, CUDA multiplies by its reciprocal and gets other bits.
    scale = amax.float() / torch.full((), largest_code, device=amax.device)
    return torch.where(scale > 0, scale, 1.0)


def to_e4m3(values: Tensor) -> Tensor:
    # Without the clamp, some torch versions turn values past 464 into NaN.
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """[out, in] uint8 below 16 -> [out, ceil(in / 2)], the even column in the low nibble."""
    even = pad(nibbles, columns=2)
    return even[:, 0::2] | even[:, 1::2] << 4


def unpack_nibbles(packed: Tensor, columns: int) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), dim=2).flatten(1)[:, :columns]
