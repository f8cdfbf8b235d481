"""Weight formats in plain torch, on any device. These definitions are what the kernels are tested against."""

from gates.formats.base import Weight
from gates.formats.bf16 import Bf16, Dequantized
from gates.formats.block_fp8 import BlockFp8
from gates.formats.fp8_int4 import Fp8Int4
from gates.formats.lossless12 import Lossless12
from gates.formats.nvfp4 import Nvfp4
from gates.formats.row_fp8 import RowFp8
from gates.formats.tile_fp8 import TileFp8

FORMATS: dict[str, type[Weight]] = {
    format.name: format for format in (Bf16, RowFp8, BlockFp8, Fp8Int4, Lossless12, TileFp8, Nvfp4)
}

__all__ = [
    "FORMATS",
    "Bf16",
    "BlockFp8",
    "Dequantized",
    "Fp8Int4",
    "Lossless12",
    "Nvfp4",
    "RowFp8",
    "TileFp8",
    "Weight",
]
