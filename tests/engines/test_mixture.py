"""The routed block of the project's engine, against float64 on what its formats and schemes define."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import tiny
from support.driving import forced_logits, open_engine, open_store, random_tokens, relative_error, same_bits
from support.rounded_reference import round_input
from support.tiny_quantized import edit_tensors, write_quantized
from support.weights import normal, rough_weight

from gates.engines.native.dense import DenseMatrix
from gates.engines.native.engine import NativeEngine
from gates.engines.native.ops import ops_for
from gates.engines.native.rounded import RoundedExperts
from gates.engines.native.stacks import DenseStack
from gates.engines.protocols import Placement
from gates.formats.inputs import InputScheme
from gates.formats.registry import find_format
from gates.formats.row_fp8 import RowFp8
from gates.kernels.contract import Routing
from gates.settings.policy import Policy, RoleFormats

TOKENS, STEPS, COUNT = random_tokens(40), 3, 6
EXPERT = "model.layers.0.mlp.experts.{}.{}_proj"

# Name -> the scheme of an expert's gate (part 0) or up (1).
SCHEMES = {
    "fp8_token": lambda expert, part: ("fp8_token",),
    "fp8_group": lambda expert, part: ("fp8_group",),
    "fp8_group_16": lambda expert, part: ("fp8_group", None, 16),
    "one_scale": lambda expert, part: ("fp8_static", 0.003),
    "own_scales": lambda expert, part: ("nvfp4", 0.001 * 1.3**expert),
    "parts_differ": lambda expert, part: ("fp8_static", 0.002 * 1.3 ** (expert + 3 * part)),
    "kinds_differ": lambda expert, part: [("bf16",), ("int8_token",), ("int8_static", 0.01 * expert)][
        expert % 3
    ],
}


def experts_in(format, **fields):
    return Policy(weights=RoleFormats(expert_gate_up=format, expert_down=format), **fields)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.write_variant(tmp_path_factory.mktemp("model"), "qwen3_moe", num_hidden_layers=2)


def stack_of(experts):
    if not experts[0][0].codes.is_cuda:
        return DenseStack(list(map(DenseMatrix, experts)))
    from gates.kernels.stacks import PackedStack

    return PackedStack([[[gate], [up]] for gate, up in experts], "silu")


@pytest.mark.parametrize("case", SCHEMES)
def test_each_choice_is_rounded_as_its_expert_declares(case, device):
    weights = [
        [RowFp8.quantize(rough_weight(21, 150, 6 * i + 3 * j).to(device)) for j in (0, 1)]
        for i in range(COUNT)
    ]
    schemes = [InputScheme(*SCHEMES[case](expert, part)) for expert in range(COUNT) for part in (0, 1)]
    placement = Placement("expert_gate_up", 0, "decode", "row_fp8", "row_fp8", "", 0)
    rounded = RoundedExperts(stack_of(weights), True, placement, schemes, device)
    x = normal(11, 150, seed=5).bfloat16()
    route = ops_for(device).route(normal(11, COUNT).to(device), Routing(2, True, None))
    expected = [
        weights[expert][part].dequantize().cpu().double()
        @ round_input(row, *SCHEMES[case](expert, part)).double()
        for row, experts in zip(x, route.experts.tolist(), strict=True)
        for expert in experts
        for part in (0, 1)
    ]
    products = rounded(x.to(device), route)
    # Without FP8's own blocks, a GPU multiplies the values in bf16.
    limit = 1e-2 if case == "fp8_group_16" and device.type == "cuda" else 2e-5
    assert relative_error(products, torch.cat(expected).view(22, 42)) < limit
    assert same_bits(rounded(x.repeat_interleave(2, 0).to(device), route), products)


def assert_block_is_right(engine, matrix, rounded=lambda x, module: x):
    """The first layer's, from its own input and scores, through prefill and decode."""
    seen = {}

    def tap(op, layer, output):
        if layer == 0:
            seen.setdefault(op, []).append(output.double().cpu())
        return output

    def product(x, expert, part):
        module = EXPERT.format(expert, part)
        return matrix(module).double() @ rounded(x.bfloat16(), module).double()

    session = engine.open([len(TOKENS)])
    session.prefill(0, TOKENS[:-STEPS], STEPS, tap)
    for token in TOKENS[-STEPS:]:
        session.decode([0], torch.tensor([token], device=engine.device), tap)
    rows, scores, found = (torch.cat(seen[op]) for op in ("mlp_norm", "router", "experts"))
    expected = torch.zeros_like(found)
    for x, best, ids, total in zip(rows, *scores.topk(2), expected, strict=True):
        for weight, expert in zip(best.softmax(0), ids.tolist(), strict=True):
            total += weight * product(
                F.silu(product(x, expert, "gate")) * product(x, expert, "up"), expert, "down"
            )
    # The activation's last bit moves a code now and then.
    assert (found - expected).norm() / expected.norm() < 2e-3


def stored_in(folder):
    checkpoint = tiny.open_path(folder)
    return lambda module: checkpoint.matrix(module, torch.device("cpu")).dequantize()


def expert_placements(engine, layer=0):
    return [each for each in engine.placements if each.role.startswith("expert") and each.layer == layer]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["bf16", "tile_fp8", "nvfp4", "int6.Int6"])
def test_a_policys_format_reaches_each_expert(format, original, device, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    engine, stored = open_engine(original, device, experts_in(format)), stored_in(original)

    def matrix(module):
        return find_format(format).quantize(stored(module).bfloat16()).dequantize()

    assert_block_is_right(engine, matrix)
    assert {each.dequantized for each in expert_placements(engine)} == {"." in format}
    gate_ups = [torch.cat([matrix(EXPERT.format(i, part)) for part in ("gate", "up")]) for i in range(COUNT)]
    assert torch.equal(engine.values("expert_gate_up", 0).cpu(), torch.cat(gate_ups).bfloat16())
    held = engine.experts()[0]["expert_gate_up"]
    assert torch.equal(torch.stack(list(held)).bfloat16().cpu(), torch.stack(gate_ups).bfloat16())


@pytest.mark.slow
def test_a_checkpoints_scales_reach_each_expert(original, tmp_path, device):
    parts = {"gate": 1.0, "up": 1.0, "down": 1.7}
    scales = {
        EXPERT.format(i, part): size * 1.3**i / 256 for i in range(COUNT) for part, size in parts.items()
    }
    changes = {f"{module}.input_scale": torch.tensor(scale) for module, scale in scales.items()}
    engine = open_engine(edit_tensors(write_quantized(original, tmp_path, "modelopt_nvfp4"), changes), device)
    assert {each.activations for each in expert_placements(engine)} == {"nvfp4"}
    assert_block_is_right(
        engine, stored_in(tmp_path), lambda x, module: round_input(x, "nvfp4", scales[module])
    )


def test_experts_in_different_formats_run_together(original, tmp_path, device):
    skipped = [EXPERT.format(1, part) for part in ("gate", "up", "down")]
    folder = write_quantized(
        original, tmp_path, "ct_fp8_row", skipped, ignore=["lm_head", "re:.*mlp.gate$", *skipped]
    )
    engine = open_engine(folder, device, Policy(activations="bf16"))
    assert_block_is_right(engine, stored_in(folder))
    assert not any(each.dequantized for each in expert_placements(engine, layer=1))
    if device.type == "cuda":
        assert all(each.dequantized and "fp32 copy" in each.note for each in expert_placements(engine))


def test_vendor_kernels_say_what_the_experts_run_on(original, device):
    engine = open_engine(original, device, Policy(kernels="vendor"))
    assert_block_is_right(engine, stored_in(original))
    for each in expert_placements(engine):
        assert each.kernel == ("cuda_mma" if device.type == "cuda" else "torch_matmul")
        assert (each.note is not None) == (device.type == "cuda")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "policy"),
    [
        ("qwen3_moe_sparse", Policy()),
        ("granitemoe", experts_in("block_fp8", activations="fp8_group")),
        ("gemma4_moe", experts_in("int4")),
        ("gemma4_moe", experts_in("nvfp4", activations="nvfp4")),
    ],
)
def test_logits_have_the_same_bits_in_any_batch_and_slot(variant, policy, tmp_path, device):
    engine = open_engine(tiny.write_variant(tmp_path, variant), device, policy)
    count = 33 if device.type == "cuda" else 6
    sequences = [random_tokens(STEPS + 1 + index, seed=index) for index in range(count)]
    together = forced_logits(engine, sequences, STEPS)
    assert together.isfinite().all()
    for chosen, slots in (([4], [2]), ([5, 0, 2], [1, 3, 0])):
        assert same_bits(
            forced_logits(engine, [sequences[i] for i in chosen], STEPS, slots), together[chosen]
        )


def test_lossless_experts_have_the_bits_of_bf16(original, device):
    store = open_store(original, device)
    expected = forced_logits(NativeEngine(store, Policy()), [TOKENS], STEPS)
    lossless = NativeEngine(store, experts_in("lossless12"))
    assert {each.format for each in expert_placements(lossless)} == {"lossless12"}
    assert same_bits(forced_logits(lossless, [TOKENS], STEPS), expected)


def test_a_nan_in_the_router_reaches_the_logits(original, device):
    def spoil(op, layer, output):
        return output.index_fill(1, torch.tensor([4], device=device), torch.nan) if op == "router" else output

    engine = open_engine(original, device)
    for tokens in (TOKENS, TOKENS[:1]):
        assert engine.open([len(tokens)]).prefill(0, tokens, 0, spoil).logits.isnan().all()
