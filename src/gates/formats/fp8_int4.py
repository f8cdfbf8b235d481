"""`fp8_int4`: `row_fp8`, plus what it got wrong as INT4 with one scale for each 1×128 block."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gates.formats.base import Weight, block_amax, pack_nibbles, scale_for, spread, unpack_nibbles
from gates.formats.packing import Packed, StackPlanes, nibble_chunk, paired, row_pairs, unit_words
from gates.formats.registry import BF16_ERROR
from gates.formats.row_fp8 import RowFp8

INT4_MAX = 7
INT4_ZERO = 8


@dataclass(frozen=True, eq=False)
class Fp8Int4(Weight):
    name = "fp8_int4"
    bits = 12.25
    error = BF16_ERROR

    coarse: RowFp8
    residual: Tensor  # [out, ceil(in / 2)] uint8: two codes a byte, each plus INT4_ZERO
    scales: Tensor  # [out, blocks] fp32

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        coarse = RowFp8.quantize(weight)
        error = weight - coarse.dequantize()
        scales = scale_for(block_amax(error), INT4_MAX)
        codes = (error / spread(scales, weight.shape[1])).round().clamp(-INT4_MAX, INT4_MAX)
        return cls(coarse, pack_nibbles((codes + INT4_ZERO).to(torch.uint8)), scales)

    def dequantize(self) -> Tensor:
        columns = self.shape[1]
        codes = unpack_nibbles(self.residual, columns).float() - INT4_ZERO
        return self.coarse.dequantize() + codes * spread(self.scales, columns)

    @staticmethod
    def pack(stack: StackPlanes) -> Packed:
        coarse = RowFp8.pack(lambda plane: stack(lambda w: plane(w.coarse)))
        residual = nibble_chunk(stack(lambda w: paired(unit_words(w.residual, w, fill=8))))
        scales = row_pairs(stack(lambda w: w.scales))
        return Packed(torch.cat((coarse.data, residual), dim=2), coarse.row_values, scales)
