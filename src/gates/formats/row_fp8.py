"""`row_fp8`: E4M3 with one scale for each row."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from gates.formats.base import E4M3_MAX, Weight, matrix_shape, scale_for, to_e4m3


@dataclass(frozen=True, eq=False)
class RowFp8(Weight):
    name = "row_fp8"
    bits = 8

    codes: Tensor  # [out, in] E4M3
    scales: Tensor  # [out, 1] fp32

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        scales = scale_for(weight.abs().amax(1, keepdim=True), E4M3_MAX)
        return cls(to_e4m3(weight / scales), scales)

    def dequantize(self) -> Tensor:
        return self.codes.float() * self.scales

    @property
    def shape(self) -> tuple[int, int]:
        return matrix_shape(self.codes)
