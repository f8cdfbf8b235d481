"""E4M3 inside Triton kernels, by bit operations, since GPUs before sm_89 have no such type."""

import triton
import triton.language as tl

from gates.formats import fp8_cache

PEAK_WEIGHT = tl.constexpr(fp8_cache.PEAK_WEIGHT)


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    """fp32 -> the nearest E4M3 value, in fp32. It saturates, and keeps a NaN."""
    size = tl.where(tl.abs(x) > 448.0, 448.0, tl.abs(x))
    # A power of two so large that fp32's spacing there is E4M3's at `size`.
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 - 6)
    carrier = ((exponent + 20) << 23).to(tl.float32, bitcast=True)
    sign = x.to(tl.int32, bitcast=True) >> 31 << 31
    return (((size + carrier) - carrier).to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def scaled(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`cache_codes`, in fp32."""
    return rounded(tl.div_rn(x.to(tl.bfloat16).to(tl.float32), scale))


@triton.jit
def to_bytes(value: tl.tensor) -> tl.tensor:
    """An E4M3 value over 256 has the same exponent and mantissa bits in fp16."""
    bits = (value * (1 / 256)).to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
    return ((bits >> 8 & 0x80) | (bits >> 7 & 0x7F)).to(tl.uint8)


@triton.jit
def from_bytes(byte: tl.tensor) -> tl.tensor:
    """In bf16."""
    code = byte.to(tl.int32)
    bits = tl.where(code & 0x7F == 0x7F, 0x7FFF, (code & 0x80) << 8 | (code & 0x7F) << 7)
    return (bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256).to(tl.bfloat16)


@triton.jit
def rounded_weights(weights: tl.tensor) -> tl.tensor:
    """A softmax's weights, the largest of which is 1."""
    return rounded(weights * PEAK_WEIGHT) * (1 / PEAK_WEIGHT)
