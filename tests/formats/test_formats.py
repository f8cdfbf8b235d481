"""Each format against its definition, worked out number by number from the bit fields."""

import numpy as np
import pytest
import torch
from support.driving import same_bits
from support.weights import every_bf16, normal, rough_weight

from gates.formats import base
from gates.formats.lossless12 import Lossless12
from gates.formats.registry import BUILT_IN, find_format

E4M3 = np.array(
    [m / 8 * 2.0**-6 if e == 0 else (1 + m / 8) * 2.0 ** (e - 7) for e in range(16) for m in range(8)][:-1]
)
E2M1 = np.array([m / 2 if e == 0 else (1 + m / 2) * 2.0 ** (e - 1) for e in range(4) for m in range(2)])


def nearest(values, grid):
    """On a tie, the even code."""
    distances = np.abs(np.abs(values.astype(np.float64))[..., None] - grid)
    best = distances == distances.min(-1, keepdims=True)
    codes = np.argmax(best * (2 - np.arange(len(grid)) % 2), axis=-1)
    return (np.sign(values) * grid[codes]).astype(np.float32)


def by_group(weight, rows, columns, quantize):
    out = np.empty_like(weight)
    for i in range(0, weight.shape[0], rows):
        for j in range(0, weight.shape[1], columns):
            out[i : i + rows, j : j + columns] = quantize(weight[i : i + rows, j : j + columns])
    return out


def fp8(group):
    scale = np.abs(group).max() / np.float32(448) or np.float32(1)
    return nearest(group / scale, E4M3) * scale


def int4(group):
    scale = np.abs(group).max() / np.float32(7) or np.float32(1)
    return np.rint(group / scale) * scale


def fp8_int4(weight):
    coarse = by_group(weight, 1, weight.shape[1], fp8)
    return coarse + by_group(weight - coarse, 1, 128, int4)


def nvfp4(weight):
    tensor_scale = np.abs(weight).max() / np.float32(6 * 448)

    def fp4(group):
        step = (nearest(np.abs(group).max() / (6 * tensor_scale), E4M3) or np.float32(1)) * tensor_scale
        return nearest(group / step, E2M1) * step

    return by_group(weight, 1, 16, fp4)


def bf16(values):
    return torch.tensor(values).bfloat16().float().numpy()


def symmetric(group, middle):
    scale = bf16(np.abs(group).max() / np.float32(middle - 0.5)) or np.float32(1)
    return np.rint(bf16(group / scale)).clip(-middle, middle - 1) * scale


def mxfp4(group):
    scale = np.float32(2 ** np.floor(np.log2((float(np.abs(group).max()) or 1) / 3.5)))
    return nearest(group / scale, E2M1) * scale


DEFINITIONS = {
    "bf16": lambda weight: weight,
    "lossless12": lambda weight: weight,
    "row_fp8": lambda weight: by_group(weight, 1, weight.shape[1], fp8),
    "block_fp8": lambda weight: by_group(weight, 1, 128, fp8),
    "tile_fp8": lambda weight: by_group(weight, 128, 128, fp8),
    "fp8_int4": fp8_int4,
    "nvfp4": nvfp4,
    "int8": lambda weight: by_group(weight, 1, weight.shape[1], lambda group: symmetric(group, 128)),
    "int4": lambda weight: by_group(weight, 1, 32, lambda group: symmetric(group, 8)),
    "mxfp4": lambda weight: by_group(weight, 1, 32, mxfp4),
}


@pytest.mark.parametrize("format", BUILT_IN)
def test_it_equals_its_definition_with_short_blocks_zeros_and_outliers(format):
    weight = rough_weight(133, 201)
    quantized = find_format(format).quantize(weight)
    assert quantized.shape == (133, 201)
    np.testing.assert_array_equal(quantized.dequantize().numpy(), DEFINITIONS[format](weight.float().numpy()))


@pytest.mark.parametrize("size", [0, 1e-40, 1e-30, 1e38])
@pytest.mark.parametrize("format", BUILT_IN)
def test_extreme_weights_stay_finite_and_close(format, size):
    weight = (normal(4, 150).clamp(-3, 3) * size).bfloat16().double()
    error = find_format(format).quantize(weight.bfloat16()).dequantize().double() - weight
    vanishes = format == "mxfp4" and size < 2.0**-129  # half of its smallest value
    assert error.norm() <= (1 if vanishes else 0.15) * weight.norm()


@pytest.mark.parametrize("format", BUILT_IN)
def test_its_size_is_as_stated(format):
    quantized = find_format(format).quantize(normal(256, 4096).bfloat16())
    assert -0.1 < 8 * quantized.nbytes / (256 * 4096) - find_format(format).bits < 0.01


@pytest.mark.parametrize("format", BUILT_IN)
def test_slabs_hold_the_codes_of_the_whole(format, monkeypatch):
    monkeypatch.setattr(base, "SLAB_WEIGHTS", 1)
    weight = rough_weight(300, 150)
    slabs = find_format(format).quantize_slabs(weight)
    assert len(slabs) == 3
    assert same_bits(
        torch.cat([slab.dequantize() for slab in slabs]), find_format(format).quantize(weight).dequantize()
    )


@pytest.mark.parametrize("columns", [256, 1, 201])
@pytest.mark.parametrize("seed", [None, 1, 2])
def test_lossless_returns_every_bit_pattern_in_any_mix(seed, columns):
    weight = every_bf16(seed).flatten().repeat(2)[: -(-65536 // columns) * columns].view(-1, columns)
    assert same_bits(Lossless12.quantize(weight).to_bf16(), weight)
