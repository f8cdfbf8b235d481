"""Routing and the experts' products on a GPU, against float64 on what the formats define."""

import pytest
import torch
import torch.nn.functional as F
from support.driving import relative_error, same_bits
from support.weights import INTEGER_VARIANTS, normal, rough_weight, stored_integers

from gates.formats.bf16 import Bf16
from gates.formats.block_fp8 import BlockFp8
from gates.formats.registry import BUILT_IN, find_format
from gates.formats.stacking import Fp32
from gates.kernels.contract import Routing

pytestmark = pytest.mark.gpu
pytest.importorskip("cuda.core", reason="cuda-core is installed on Linux only")

from gates.kernels.routing import combine, route  # noqa: E402
from gates.kernels.stacks import PackedStack  # noqa: E402

ACTIVATIONS = {"silu": F.silu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}
# Experts, chosen, hidden, inner, activation.
SHAPES = {"odd": (5, 2, 150, 21, "silu"), "gemma": (12, 8, 2816, 704, "gelu_tanh")}


def make_experts(quantize, count, hidden, inner):
    """(gate, up, down) of each."""
    shapes = [(inner, hidden), (inner, hidden), (hidden, inner)]
    return [[quantize(*shape, 9 * i + 3 * j) for j, shape in enumerate(shapes)] for i in range(count)]


def quantizer(format):
    if format == Fp32.name:
        return lambda *shape: Fp32(rough_weight(*shape).cuda().float() / 3)
    return lambda *shape: find_format(format).quantize(rough_weight(*shape).cuda())


def stacks(experts, activation="silu"):
    gate_up = PackedStack([[[gate], [up]] for gate, up, _ in experts], activation)
    return gate_up, PackedStack([[[down]] for _, _, down in experts])


def mix(gate_up, down, x, scores, rule):
    chosen = route(scores, rule)
    return combine(down.multiply(gate_up.multiply_gated(x, chosen), chosen), chosen)


def expected_products(matrices, x, ids):
    """x has a row for each id."""
    every = torch.stack([x.double() @ matrix.double().T for matrix in matrices])
    return every[ids.flatten().long(), torch.arange(len(x))]


def check_layer(experts, chosen, activation):
    count, hidden = len(experts), experts[0][0].shape[1]
    gate_up, down = stacks(experts, activation)
    rule = Routing(chosen, True, normal(count).cuda())
    x, scores = normal(200, hidden, seed=5).bfloat16().cuda(), normal(200, count, seed=6).cuda()
    found = route(scores, rule)

    halves, activated = gate_up.multiply(x, found), gate_up.multiply_gated(x, found)
    matrices = [torch.cat((gate.dequantize(), up.dequantize())) for gate, up, _ in experts]
    expected = expected_products(matrices, x.repeat_interleave(chosen, 0), found.experts)
    assert relative_error(halves, expected) < 2e-5
    gate, up = halves.double().chunk(2, dim=1)
    torch.testing.assert_close(activated.double(), ACTIVATIONS[activation](gate) * up, rtol=2**-8, atol=1e-9)
    products = down.multiply(activated, found)
    expected = expected_products([each[2].dequantize() for each in experts], activated, found.experts)
    assert relative_error(products, expected) < 2e-5
    together = combine(products, found)
    weighted = products.double().unflatten(0, (-1, chosen)) * found.weights[..., None]
    assert relative_error(together, weighted.sum(1)) < 1e-5

    for rows in (1, 3, 12, 32, 70):  # groups of 8 to 64, after those of 128
        some = torch.randperm(200, generator=torch.Generator().manual_seed(rows))[:rows].cuda()
        assert same_bits(mix(gate_up, down, x[some], scores[some], rule), together[some])
    for row in range(0, 200, 23):
        alone, own = gate_up.mix_single(down, x[row, None].clone(), scores[row, None].clone(), rule)
        assert same_bits(alone[0], together[row])
        assert same_bits(own.experts[0], found.experts[row])
        assert same_bits(own.weights[0], found.weights[row])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("format", [*BUILT_IN, Fp32.name])
def test_products_are_right_and_have_the_same_bits_in_any_batch_and_slot(format, shape):
    count, chosen, hidden, inner, activation = SHAPES[shape]
    check_layer(make_experts(quantizer(format), count, hidden, inner), chosen, activation)


@pytest.mark.parametrize("variant", INTEGER_VARIANTS[1::3], ids=str)
def test_a_checkpoints_integers_stack_too(variant):
    def quantize(out, columns, seed):
        return stored_integers(out, columns, *variant, seed=seed, device="cuda")

    check_layer(make_experts(quantize, 5, 300, 150), 2, "silu")


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(("count", "chosen"), [(1, 1), (5, 2), (128, 8), (300, 32)])
def test_a_route_has_the_best_scores_with_ties_to_the_lowest_id(count, chosen, normalized):
    scores, gains = 4 * normal(2100, count), normal(count, seed=1)
    scores[:100] = (scores[:100] / 8).round()  # zeros of both signs among them
    scores[100, 1:] = -torch.inf
    found = route(scores.cuda(), Routing(chosen, normalized, gains.cuda()))
    best = scores.sort(dim=1, descending=True, stable=True).indices[:, :chosen]
    assert torch.equal(found.experts.cpu(), best.int())
    weights = scores.double().softmax(1).gather(1, best)
    weights = weights / weights.sum(1, keepdim=True) if normalized else weights
    torch.testing.assert_close(found.weights.cpu().double(), weights * gains[best], rtol=1e-5, atol=1e-12)

    choices, spans = found.groups.choices.tolist(), found.groups.spans.tolist()
    served = {choice: expert for expert, first, size, _ in spans for choice in choices[first : first + size]}
    assert served == dict(enumerate(best.flatten().tolist()))
    assert sum(span[2] for span in spans) == len(served)
    assert max(span[2] for span in spans) <= found.groups.size


@pytest.mark.parametrize("normalized", [False, True])
def test_renumbering_the_experts_changes_no_bit(normalized):
    experts, order = make_experts(quantizer("bf16"), 40, 150, 21), normal(40, seed=3).argsort()
    x, scores = normal(70, 150, seed=5).bfloat16().cuda(), normal(70, 40, seed=6).cuda()
    rule = Routing(4, normalized, None)
    renumbered = stacks([experts[i] for i in order])
    assert same_bits(mix(*renumbered, x, scores[:, order], rule), mix(*stacks(experts), x, scores, rule))


def test_experts_that_no_row_chose_are_not_read():
    experts, rule = make_experts(quantizer("bf16"), 5, 150, 21), Routing(2, True, None)
    x, scores = normal(70, 150, seed=5).bfloat16().cuda(), normal(70, 5, seed=6).cuda()
    scores[:, ::3] -= 100
    expected = mix(*stacks(experts), x, scores, rule)
    experts[0] = experts[3] = [Bf16(weight.values * torch.nan) for weight in experts[0]]
    gate_up, down = stacks(experts)
    assert same_bits(mix(gate_up, down, x, scores, rule), expected)
    assert same_bits(gate_up.mix_single(down, x[:1], scores[:1], rule)[0], expected[:1])


@pytest.mark.parametrize("normalized", [False, True])
def test_a_score_that_is_not_finite_spoils_its_row_and_no_other(normalized):
    gate_up, down = stacks(make_experts(quantizer("bf16"), 5, 150, 21))
    x, scores = normal(6, 150, seed=5).bfloat16().cuda(), normal(6, 5, seed=6).cuda()
    rule = Routing(2, normalized, None)
    healthy = mix(gate_up, down, x, scores, rule)
    scores[0], scores[1], scores[2, 4], scores[3, 1], scores[4, 0] = (
        torch.nan,
        -torch.inf,
        torch.nan,
        torch.inf,
        -torch.nan,
    )
    ids = route(scores, rule).experts
    assert ((ids >= 0) & (ids < 5)).all()
    found = mix(gate_up, down, x, scores, rule)
    assert found[:5].isnan().all()
    assert same_bits(found[5], healthy[5])
    assert gate_up.mix_single(down, x[2:3], scores[2:3], rule)[0].isnan().all()


def test_activation_scales_multiply_their_blocks():
    experts = make_experts(quantizer("row_fp8"), 5, 300, 21)
    x = BlockFp8.quantize(rough_weight(90, 300, seed=3).cuda() + 0.001)
    found = route(normal(90, 5).cuda(), Routing(2, True, None))
    stack, codes = stacks(experts)[0], x.codes.bfloat16()
    products = stack.multiply(codes, found, x.scales)
    few = route(normal(90, 5)[:9].cuda(), Routing(2, True, None))
    assert same_bits(stack.multiply(codes[:9], few, x.scales[:9]), products[:18])
    matrices = [torch.cat((gate.dequantize(), up.dequantize())) for gate, up, _ in experts]
    expected = expected_products(matrices, x.dequantize().repeat_interleave(2, 0), found.experts)
    assert relative_error(products, expected) < 2e-5
