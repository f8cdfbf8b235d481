"""E4M3 inside Triton kernels. GPUs before sm_89 have no such type, so there the cache goes as bytes.

`cache` is a pointer into the cache. Its type tells whether to convert by the GPU's instructions or by bit
operations. Both give the same values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gates.formats import fp8_cache
from gates.kernels.contract import LayerCache
from gates.kernels.nvrtc import architecture

FIRST_WITH_E4M3 = 89
PEAK_WEIGHT = tl.constexpr(fp8_cache.PEAK_WEIGHT)


def operands(cache: LayerCache) -> tuple[Tensor, Tensor, Tensor | None]:
    """The cache as the kernels take it."""
    if cache.scales is None or architecture(cache.keys.device) >= FIRST_WITH_E4M3:
        return cache
    return cache.keys.view(torch.uint8), cache.values.view(torch.uint8), cache.scales


@triton.jit
def encoded(x: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """fp32 -> the nearest code. It saturates, and keeps a NaN."""
    if cache.dtype.element_ty == tl.uint8:
        size = tl.where(tl.abs(x) > 448.0, 448.0, tl.abs(x))
        # A power of two so large that fp32's spacing there is E4M3's at `size`.
        exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 - 6)
        carrier = ((exponent + 20) << 23).to(tl.float32, bitcast=True)
        # An E4M3 value over 256 has the same exponent and mantissa bits in fp16.
        bits = (((size + carrier) - carrier) * (1 / 256)).to(tl.float16).to(tl.uint16, bitcast=True)
        code = ((x.to(tl.int32, bitcast=True) >> 24 & 0x80) | (bits.to(tl.int32) >> 7 & 0x7F)).to(tl.uint8)
    else:
        code = x.to(tl.float8e4nv)
    return code


@triton.jit
def decoded(code: tl.tensor) -> tl.tensor:
    """In fp16, which holds every E4M3 value."""
    if code.dtype == tl.uint8:
        byte = code.to(tl.int32)
        bits = tl.where(byte & 0x7F == 0x7F, 0x7FFF, (byte & 0x80) << 8 | (byte & 0x7F) << 7)
        value = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256
    else:
        value = code.to(tl.float16)
    return value


@triton.jit
def scaled(x: tl.tensor, scale: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """`cache_codes`."""
    return encoded(tl.div_rn(x.to(tl.bfloat16).to(tl.float32), scale), cache)


@triton.jit
def rounded_weights(weights: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """A softmax's weights, the largest of which is 1, times PEAK_WEIGHT. In fp16."""
    return decoded(encoded(weights * PEAK_WEIGHT, cache))
