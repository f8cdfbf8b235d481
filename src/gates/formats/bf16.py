"""`bf16`: 16 bits a weight, with no scale."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gates.formats.base import Weight
from gates.formats.registry import BF16_ERROR


@dataclass(frozen=True, eq=False)
class Bf16(Weight):
    name = "bf16"
    bits = 16
    error = BF16_ERROR
    lossless = True

    values: Tensor  # [out, in] bf16

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        return cls(weight.to(torch.bfloat16))

    def dequantize(self) -> Tensor:
        return self.values.float()

    @property
    def reader(self) -> str:
        return Bf16.__name__


@dataclass(frozen=True, eq=False)
class Dequantized(Bf16):
    """A checkpoint's format that no kernel reads, widened to bf16."""

    lossless = False

    source: str = "unknown"
    """The stored format, such as `gguf_q4_k`."""
    stored_bytes: int = 0

    @property
    def label(self) -> str:
        return self.source


def values_of(weight: Weight) -> Tensor:
    """[out, in] in fp32, or in bf16 where that needs no copy."""
    return weight.values if isinstance(weight, Bf16) else weight.dequantize()
