"""The matrices of both devices against float64 products of what the formats define."""

import pytest
import torch
import torch.nn.functional as F
from support.driving import relative_error, same_bits
from support.weights import INTEGER_VARIANTS, every_bf16, normal, rough_weight, stored_integers

from gates.engines.native.dense import DenseMatrix
from gates.formats.bf16 import Bf16
from gates.formats.block_fp8 import BlockFp8
from gates.formats.lossless12 import Lossless12
from gates.formats.nvfp4 import Nvfp4
from gates.formats.registry import BUILT_IN, find_format
from gates.formats.row_fp8 import RowFp8
from gates.kernels.tiling import batches_for_each_tiling, tiling_for, wide_tiling_for

SHAPES = [(5, 3), (301, 150), (4104, 576), (16390, 200), (19, 33000)]
BATCHES = [1, 2, 7, 16, 33]
ACTIVATIONS = {"silu": F.silu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}

# Each ends in part of a tile and part of a unit, and has a last range that is short.
WIDE_CASES = [(2056, 9000, 33), (4090, 2950, 90), (4104, 1590, 250), (8712, 5000, 200), (28680, 900, 300)]
# Each of `one_row`'s tilings, with ranges of odd lengths, short last ones, and parts of a tile and a unit.
ROW_CASES = [(4096, 4096), (4096, 4290), (6148, 5000), (16384, 4096), (16388, 4230)]


def place(parts, bias=None, gated=None):
    if parts[0].dequantize().device.type == "cpu":
        return DenseMatrix(parts, bias)
    from gates.kernels.linear import PackedMatrix

    return PackedMatrix([[part] for part in parts], bias, gated)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("format", BUILT_IN)
def test_products_are_right_and_have_the_same_bits_in_any_batch_and_slot(format, shape, device):
    weight, bias = rough_weight(*shape), normal(shape[0])
    defined = find_format(format).quantize(weight).dequantize()
    quantized = find_format(format).quantize(weight.to(device))
    assert same_bits(quantized.dequantize(), defined)
    matrix = place([quantized], bias.to(device))
    x = normal(33, shape[1], seed=5).bfloat16().to(device)
    x[4] *= 2.0**40  # far past fp16
    together = matrix.multiply(x)
    assert relative_error(together, x.cpu().double() @ defined.double().T + bias) < 2e-5
    for rows in BATCHES:
        chosen = torch.randperm(33, generator=torch.Generator().manual_seed(rows))[:rows].to(device)
        assert same_bits(matrix.multiply(x[chosen]), together[chosen])
    assert torch.equal(matrix.to_bf16().cpu(), defined.bfloat16())
    assert relative_error(matrix.vendor(x), together) < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("format", BUILT_IN)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_gated_matrix_gives_its_activation_and_its_halves(format, activation):
    parts = [
        find_format(format).quantize(rough_weight(203, 150, seed).cuda() * (1 + seed)) for seed in (0, 7)
    ]
    bias, x = normal(406).cuda(), normal(9, 150, seed=5).bfloat16().cuda()
    expected = x.double() @ torch.cat([part.dequantize() for part in parts]).double().T + bias
    matrix = place(parts, bias, gated=activation)
    activated, halves = matrix.multiply_gated(x, keep_halves=True)
    assert relative_error(halves, expected) < 2e-5
    gate, up = halves.double().chunk(2, dim=1)
    torch.testing.assert_close(activated.double(), ACTIVATIONS[activation](gate) * up, rtol=2**-8, atol=1e-12)
    assert same_bits(matrix.multiply_gated(x, keep_halves=False)[0], activated)
    assert relative_error(matrix.vendor(x), expected) < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize(("out", "columns"), ROW_CASES)
@pytest.mark.parametrize("format", BUILT_IN)
def test_one_row_of_a_large_matrix_has_its_bits_in_a_batch(format, out, columns):
    generator = torch.Generator("cuda").manual_seed(0)
    weights, x, bias = (
        torch.randn(shape, generator=generator, device="cuda")
        for shape in ((2, out // 2, columns), (3, columns), (out,))
    )
    x = x.bfloat16()
    x[1, 70] = torch.inf
    matrix = place([find_format(format).quantize(half.bfloat16()) for half in weights], bias, gated="silu")
    together = matrix.multiply_gated(x, keep_halves=True)
    for row in range(3):
        alone = matrix.multiply_gated(x[row : row + 1], keep_halves=True)
        assert same_bits(alone[0][0], together[0][row])
        assert same_bits(alone[1][0], together[1][row])


@pytest.mark.gpu
@pytest.mark.parametrize("variant", INTEGER_VARIANTS, ids=str)
def test_one_row_of_a_checkpoints_integers_has_its_bits_in_a_batch(variant):
    matrix = place([stored_integers(6144, 4224, *variant, device="cuda")])
    x = normal(2, 4224, seed=5).bfloat16().cuda()
    assert same_bits(matrix.multiply(x[1:]), matrix.multiply(x)[1:])


def in_passes(multiply, *inputs):
    """By `linear`, which takes every batch of up to 32 rows."""
    return torch.cat([multiply(*rows) for rows in zip(*(each.split(32) for each in inputs), strict=True)])


@pytest.mark.parametrize("shape", [(960, 576), (6144, 4096), (4096, 14336), (128256, 4096)])
def test_a_few_batches_reach_the_tilings_of_all(shape):
    def tilings(batches):
        return {
            wide_tiling_for(*shape, rows, 132) or tiling_for("lossless12", *shape, rows) for rows in batches
        }

    assert tilings(batches_for_each_tiling(512)) == tilings(range(1, 513))


def test_the_wide_cases_reach_every_choice_of_the_wide_kernel():
    tilings = [wide_tiling_for(*case, multiprocessors=132) for case in WIDE_CASES]
    assert {tiling.rows for tiling in tilings} == {64, 96, 128}
    assert {tiling.tiles for tiling in tilings} == {4, 8}
    assert {tiling.splits for tiling in tilings} == {1, 2}
    assert {tiling.halved for tiling in tilings} == {0, 1}
    assert wide_tiling_for(128256, 4096, 32, multiprocessors=132) is None


@pytest.mark.gpu
@pytest.mark.parametrize(("out", "columns", "rows"), WIDE_CASES)
@pytest.mark.parametrize("format", BUILT_IN)
def test_a_wide_batch_has_the_bits_of_narrow_ones(format, out, columns, rows):
    gated = "silu" if rows > 128 else None
    weights = rough_weight(out, columns).cuda().chunk(2 if gated else 1)
    matrix = place([find_format(format).quantize(weight) for weight in weights], normal(out).cuda(), gated)
    x = normal(rows, columns, seed=5).bfloat16().cuda()
    x[4] *= 2.0**40
    x[5] *= 2.0**-125
    x[6] = 0
    expected = in_passes(matrix.multiply, x)
    for _ in range(20):  # a race need not show at once
        assert same_bits(matrix.multiply(x), expected)
    if gated:
        activated, halves = matrix.multiply_gated(x, keep_halves=True)
        assert same_bits(halves, expected)
        assert same_bits(activated, in_passes(lambda x: matrix.multiply_gated(x, keep_halves=False)[0], x))


@pytest.mark.gpu
@pytest.mark.parametrize(("out", "columns", "rows"), WIDE_CASES)
def test_a_wide_batch_with_activation_scales_has_the_bits_of_narrow_ones(out, columns, rows):
    matrix = place([RowFp8.quantize(rough_weight(out, columns).cuda())])
    x = BlockFp8.quantize(rough_weight(rows, columns, seed=3).cuda() + 0.001)
    codes = x.codes.bfloat16()
    assert same_bits(matrix.multiply(codes, x.scales), in_passes(matrix.multiply, codes, x.scales))


@pytest.mark.parametrize("shape", SHAPES)
def test_lossless_products_have_the_bits_of_bf16(shape, device):
    weight, x = rough_weight(*shape).to(device), normal(9, shape[1], seed=5).bfloat16().to(device)
    plain, packed = place([Bf16(weight)]), place([Lossless12.quantize(weight)])
    assert same_bits(packed.multiply(x), plain.multiply(x))
    assert same_bits(packed.vendor(x), plain.vendor(x))
    ids = torch.tensor([shape[0] - 1, -1, 3, shape[0] // 2], device=device)
    for matrix in (plain, packed):
        assert same_bits(matrix.rows(ids), weight[ids.clamp(min=0)].float())


@pytest.mark.gpu
@pytest.mark.parametrize(("out", "columns", "rows"), [(301, 150, 1), (301, 150, 20), *WIDE_CASES[:3]])
@pytest.mark.parametrize("format", [Bf16, Lossless12])
def test_products_in_bf16_are_those_in_fp32_rounded_once(format, out, columns, rows):
    weight, bias = format.quantize(rough_weight(out, columns).cuda()), normal(out).bfloat16().cuda()
    x, matrix = normal(rows, columns, seed=5).bfloat16().cuda(), place([weight])
    assert same_bits(matrix.multiply_bf16(x, None), matrix.multiply(x).bfloat16())
    assert same_bits(matrix.multiply_bf16(x, bias), place([weight], bias.float()).multiply(x).bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [None, 1, 2])
def test_the_kernel_unpacks_every_bf16_pattern(seed):
    weight = every_bf16(seed).cuda()
    assert same_bits(place([Lossless12.quantize(weight)]).to_bf16(), weight)


@pytest.mark.gpu
def test_the_kernel_decodes_every_fp8_and_fp4_code():
    bytes_ = torch.arange(256, dtype=torch.uint8).cuda()
    e4m3 = torch.where(bytes_ & 0x7F == 0x7F, 0, bytes_).view(torch.float8_e4m3fn).view(16, 16)
    fp4 = Nvfp4(
        bytes_[::17].repeat(256, 1)[:, :8].contiguous(), e4m3.view(256, 1), torch.tensor(1.0).cuda(), 16
    )
    negative = Nvfp4(fp4.codes | 0x88, fp4.scales, fp4.tensor_scale, 16)
    for weight in (RowFp8(e4m3, torch.ones(16, 1).cuda()), fp4, negative):
        assert torch.equal(place([weight]).multiply(torch.eye(16).bfloat16().cuda()), weight.dequantize().T)


def test_activation_scales_multiply_their_blocks(device):
    weight = RowFp8.quantize(rough_weight(301, 300).to(device))
    x = BlockFp8.quantize(rough_weight(33, 300, seed=3).to(device) + 0.001)
    matrix, codes = place([weight]), x.codes.bfloat16()
    together = matrix.multiply(codes, x.scales)
    assert relative_error(together, x.dequantize().double() @ weight.dequantize().double().T) < 2e-5
    assert same_bits(matrix.multiply(codes[20:21].clone(), x.scales[20:21].clone()), together[20:21])
