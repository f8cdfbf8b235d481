"""`row_fp8`: E4M3 with one scale for each row."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gates.formats.base import E4M3_MAX, Weight, scale_for, to_e4m3
from gates.formats.packing import Packed, StackPlanes, byte_chunks, row_pairs, unit_bytes
from gates.formats.registry import FP8_ERROR


@dataclass(frozen=True, eq=False)
class RowFp8(Weight):
    name = "row_fp8"
    bits = 8
    error = FP8_ERROR

    codes: Tensor  # [out, in] E4M3
    scales: Tensor  # [out, 1] fp32

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        scales = scale_for(weight.abs().amax(1, keepdim=True), E4M3_MAX)
        return cls(to_e4m3(weight / scales), scales)

    def dequantize(self) -> Tensor:
        return self.codes.float() * self.scales

    def rescaled(self, scale: float) -> Self:
        """Rounded again to one scale, by way of fp16 as in vLLM."""
        scales = torch.full_like(self.scales, scale)
        return type(self)(to_e4m3(self.dequantize().half() / scales), scales)

    @staticmethod
    def pack(stack: StackPlanes) -> Packed:
        return Packed(byte_chunks(stack(lambda w: unit_bytes(w.codes))), row_pairs(stack(lambda w: w.scales)))
