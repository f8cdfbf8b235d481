"""Products on the FP8 tensor cores, against float64 products of the reference's rounded inputs."""

import pytest
import torch
import torch.nn.functional as F
from support.driving import relative_error, same_bits
from support.rounded_reference import round_input
from support.weights import normal, rough_weight

from gates.formats.registry import find_format
from gates.kernels.contract import Routing
from gates.kernels.tiling import fp8_tiling_for

pytest.importorskip("triton", reason="Triton exists for Linux only")

from gates.kernels import fp8, ops, rows
from gates.kernels.fp8_rows import Scaling, round_rows
from gates.kernels.linear import PackedMatrix
from gates.kernels.stacks import PackedStack

hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)
LIMIT = 1e-3  # The tensor cores keep about 14 bits of a sum. One code in 100 off by a step would give 9e-3.
STATIC = 0.004  # which clips the largest values
SCHEMES = [("row_fp8", "fp8_token"), ("tile_fp8", "fp8_group")]
OTHER_SCHEMES = [("row_fp8", "fp8_static"), ("row_fp8", "fp8_group"), ("block_fp8", "fp8_token")]
# Most end in part of a tile, and in half a block or in part of a unit.
SHAPES = [(6, 3), (302, 150), (2056, 4130), (1030, 1290), (6148, 2240), (24590, 576)]
BATCHES = [1, 8, 20, 50, 128]


def scaling_of(scheme):
    return Scaling(scheme == "fp8_group", torch.tensor([STATIC]).cuda() if scheme == "fp8_static" else None)


def rounded(x, scheme, scale=STATIC):
    return (
        round_input(x.cpu(), scheme, scale if scheme == "fp8_static" else None).nan_to_num().double().cuda()
    )


def uneven_rows(count, columns):
    """Each row and each block of columns has a size of its own, so that a wrong scale shows."""
    sizes = 2 ** (normal(count, 1, seed=1) + normal(-(-columns // 128), seed=2)).repeat_interleave(128, 1)
    x = normal(count, columns, seed=5) * sizes[:, :columns]
    x[3, :128] = 0
    return x.bfloat16().cuda()


def test_the_shapes_reach_every_split_and_size():
    tilings = {fp8_tiling_for(*shape, batch, False) for shape in SHAPES for batch in BATCHES}
    assert {tiling.splits for tiling in tilings} == {1, 2, 4}
    assert {(tiling.warps, tiling.tiles) for tiling in tilings} == {(4, 4), (8, 8), (8, 16)}
    assert {tiling.rows for tiling in tilings} == {
        fp8_tiling_for(64, 64, n, False).rows for n in range(1, 300)
    }


@pytest.mark.gpu
@hopper
@pytest.mark.parametrize("prefill", [False, True])
@pytest.mark.parametrize(
    ("format", "scheme", "shape"),
    [(*case, shape) for case in SCHEMES for shape in SHAPES] + [(*case, SHAPES[2]) for case in OTHER_SCHEMES],
)
def test_products_are_right_and_have_the_same_bits_in_any_batch_and_slot(format, scheme, shape, prefill):
    weight, bias = find_format(format).quantize(rough_weight(*shape).cuda()), normal(shape[0]).cuda() / 100
    matrix, x = PackedMatrix([[weight]]), uneven_rows(600, shape[1])

    def multiply(x):
        return fp8.multiply(matrix, bias, round_rows(x, scaling_of(scheme)), prefill)

    together, expected = multiply(x), rounded(x, scheme) @ weight.dequantize().double().T + bias
    assert relative_error(together, expected) < LIMIT
    for count in BATCHES * 4:  # a race need not show at once
        chosen = torch.randperm(600, generator=torch.Generator().manual_seed(count))[:count].cuda()
        assert same_bits(multiply(x[chosen]), together[chosen])


@pytest.mark.gpu
@hopper
@pytest.mark.parametrize("scheme", ["fp8_token", "fp8_group"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(scheme, value):
    matrix = PackedMatrix([[find_format("row_fp8").quantize(rough_weight(302, 150).cuda())]])
    x = uneven_rows(9, 150)
    x[4, 140] = value
    products = fp8.multiply(matrix, None, round_rows(x, scaling_of(scheme)))
    assert products.isfinite().sum(1).tolist() == [302] * 4 + [0] + [302] * 4


@pytest.mark.gpu
@hopper
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize(("out", "columns", "count"), [(203, 150, 9), (1028, 4130, 70), (8204, 576, 130)])
def test_a_gated_matrix_gives_its_activation_and_its_halves(activation, out, columns, count):
    parts = [find_format("row_fp8").quantize(rough_weight(out, columns, seed).cuda()) for seed in (0, 7)]
    matrix, bias = PackedMatrix([[part] for part in parts], gated=activation), normal(2 * out).cuda()
    x = uneven_rows(count, columns)
    activated, halves = fp8.multiply_gated(matrix, bias, round_rows(x, Scaling()), keep_halves=True)
    weights = torch.cat([part.dequantize() for part in parts]).double()
    assert relative_error(halves, rounded(x, "fp8_token") @ weights.T + bias) < LIMIT
    gate, up = halves.double().chunk(2, dim=1)
    opened = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")
    torch.testing.assert_close(activated.double(), opened * up, rtol=2**-7, atol=1e-12)
    assert same_bits(fp8.multiply_gated(matrix, bias, round_rows(x[4:5], Scaling()))[0], activated[4:5])


@pytest.mark.gpu
@hopper
@pytest.mark.parametrize("scheme", ["fp8_token", "fp8_group", "fp8_static"])
@pytest.mark.parametrize("width", [40, 576, 4096])
def test_the_norm_rounds_its_result_as_the_kernel_after_it_would(scheme, width):
    matrix = PackedMatrix([[find_format("row_fp8").quantize(rough_weight(64, width).cuda())]])
    inputs = uneven_rows(11, width).float(), normal(11, width).cuda(), normal(width, seed=2).cuda(), 0.5
    total, normed, codes = rows.add_norm_rounded(*inputs, scaling_of(scheme))
    assert same_bits(total, inputs[0] + inputs[1])
    assert relative_error(normed, ops.add_norm(*inputs)[1]) < 2**-9
    apart = round_rows(normed, scaling_of(scheme))
    assert same_bits(fp8.multiply(matrix, None, codes), fp8.multiply(matrix, None, apart))


@pytest.mark.gpu
@hopper
@pytest.mark.parametrize(("format", "scheme"), [*SCHEMES, OTHER_SCHEMES[0]])
def test_each_choice_is_multiplied_by_its_expert_with_the_same_bits_in_any_batch(format, scheme):
    experts = [find_format(format).quantize(rough_weight(150, 330, 3 * seed).cuda()) for seed in range(6)]
    stack, x = PackedStack([[[expert]] for expert in experts]), uneven_rows(400, 330)
    scales, scores = [STATIC * 1.5**expert for expert in range(6)], normal(400, 6).cuda()
    scaling = Scaling(stored=torch.tensor(scales).cuda()) if scheme == "fp8_static" else scaling_of(scheme)

    def multiply(count, repeats=1):
        route = ops.route(scores[:count], Routing(2, True, None))
        inputs = round_rows(x[:count].repeat_interleave(repeats, 0), scaling, route.groups)
        return fp8.multiply(stack, None, inputs), route

    together, route = multiply(400)
    by_expert = [
        rounded(x, scheme, scale) @ expert.dequantize().double().T
        for expert, scale in zip(experts, scales, strict=True)
    ]
    expected = torch.stack(by_expert)[route.experts.flatten(), torch.arange(800) // 2]
    assert relative_error(together, expected) < LIMIT
    assert {multiply(count)[1].groups.size for count in (1, 12, 30, 100, 400)} == {8, 16, 32, 64, 128}
    for count in (1, 12, 30, 100):
        assert same_bits(multiply(count)[0], together[: 2 * count])
        assert same_bits(multiply(count, repeats=2)[0], together[: 2 * count])
