"""`block_fp8`: E4M3 with one scale for each 1×128 block."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from gates.formats.base import E4M3_MAX, Weight, block_amax, scale_for, spread, to_e4m3
from gates.formats.packing import Packed, StackPlanes, byte_chunks, row_pairs, unit_bytes
from gates.formats.registry import FP8_ERROR


@dataclass(frozen=True, eq=False)
class BlockFp8(Weight):
    name = "block_fp8"
    bits = 8.25
    error = FP8_ERROR

    codes: Tensor  # [out, in] E4M3
    scales: Tensor  # [out, blocks] fp32

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        scales = scale_for(block_amax(weight), E4M3_MAX)
        return cls(to_e4m3(weight / spread(scales, weight.shape[1])), scales)

    def dequantize(self) -> Tensor:
        return self.codes.float() * spread(self.scales, self.shape[1])

    @staticmethod
    def pack(stack: StackPlanes) -> Packed:
        return Packed(
            byte_chunks(stack(lambda w: unit_bytes(w.codes))), None, row_pairs(stack(lambda w: w.scales))
        )
