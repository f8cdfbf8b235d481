"""`tile_fp8`: E4M3 with one scale for each 128×128 tile, as in Hugging Face's FP8 checkpoints."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from gates.formats.base import BLOCK, E4M3_MAX, Weight, block_amax, matrix_shape, scale_for, spread, to_e4m3
from gates.formats.packing import HALF_TILE, Packed, StackPlanes, byte_chunks, row_pairs, unit_bytes
from gates.formats.registry import FP8_ERROR


def _spread_tiles(scales: Tensor, shape: tuple[int, int]) -> Tensor:
    return spread(spread(scales.T, shape[0]).T, shape[1])


@dataclass(frozen=True, eq=False)
class TileFp8(Weight):
    name = "tile_fp8"
    bits = 8
    error = FP8_ERROR
    fused_rows = HALF_TILE  # half a tile shares a scale, so it cannot hold rows of two parts

    codes: Tensor  # [out, in] E4M3
    scales: Tensor  # [ceil(out / 128), ceil(in / 128)] fp32

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        scales = scale_for(block_amax(block_amax(weight).T).T.contiguous(), E4M3_MAX)
        return cls(to_e4m3(weight / _spread_tiles(scales, matrix_shape(weight))), scales)

    def dequantize(self) -> Tensor:
        return self.codes.float() * _spread_tiles(self.scales, self.shape)

    def row_scales(self) -> Tensor:
        """[out, blocks]: each row's scales."""
        return self.scales.repeat_interleave(BLOCK, dim=0)[: self.shape[0]]

    @staticmethod
    def pack(stack: StackPlanes) -> Packed:
        scales = row_pairs(stack(TileFp8.row_scales))[:, :, 0].contiguous()
        return Packed(byte_chunks(stack(lambda w: unit_bytes(w.codes))), None, scales)
