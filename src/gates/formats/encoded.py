"""A checkpoint's format that no kernel reads, at its own size."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from gates.formats.base import Weight


@dataclass(frozen=True, eq=False)
class Encoded(Weight):
    """Stored codes that are decoded at each use, to the values that `Dequantized` would hold."""

    has_kernel = False

    tensors: dict[str, Tensor]
    decode: Callable[[dict[str, Tensor]], Tensor]
    """To [out, in] values, on the tensors' device."""
    size: tuple[int, int]
    source: str

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        raise TypeError("Only a checkpoint's reader has such codes.")

    def dequantize(self) -> Tensor:
        return self.decode(self.tensors).bfloat16().float()

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    @property
    def label(self) -> str:
        return self.source

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())
