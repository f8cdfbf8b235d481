"""Rounded inputs and the fp8 cache in the project's engine, against transformers."""

import pytest
import torch
from safetensors.torch import load_file
from support import tiny
from support.driving import everywhere, forced_logits, open_engine, random_tokens, relative_error, same_bits
from support.rounded_reference import E4M3, fp8_attention, nearest, round_cache, round_input, round_inputs
from support.tiny_quantized import cache_scales, edit_tensors, write_quantized

from gates.engines.native.backend import NativeBackend
from gates.engines.rounding import suits_fp8
from gates.formats.inputs import InputScheme
from gates.settings.policy import Policy

TOKENS, STEPS = random_tokens(24), 4
SCALES = [[0.03, 0.11], [0.05, 0.002], [0.004, 0.07]]  # of q, k and v by KV head; the small ones clip
ROLES = {
    "qkv": ("attn_norm", "self_attn", "qkv"),
    "attn_out": ("attention", "self_attn", "o"),
    "gate_up": ("mlp_norm", "mlp", ("gate", "up")),
}
# Name -> (the checkpoint's layout, the policy, the reference's scheme).
CASES = {
    "fp8_token": ("ct_fp8_row", Policy(activations="fp8_token"), ("fp8_token",)),
    "fp8_group": ("hf_fp8", Policy(), ("fp8_group",)),
    "fp8_group_16": ("hf_fp8_32x16", Policy(), ("fp8_group", None, 16)),
    "fp8_static": ("modelopt_fp8", Policy(), ("fp8_static", 64 / 448)),
    "int8_token": ("ct_fp8_row", Policy(activations="int8_token"), ("int8_token",)),
    "nvfp4": ("modelopt_nvfp4", Policy(), ("nvfp4", 64 / (6 * 448))),
    "nvfp4_by_token": ("ct_nvfp4", Policy(activations="nvfp4"), ("nvfp4",)),
    "fp8_group_on_nvfp4": ("ct_nvfp4", Policy(activations="fp8_group"), ("fp8_group",)),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.write_variant(tmp_path_factory.mktemp("model"), "llama_biases", num_hidden_layers=2)


def with_cache_scales(original, folder):
    return edit_tensors(write_quantized(original, folder, "ct_fp8_row"), cache_scales(2, *SCALES))


def reference_of(original, folder):
    model, checkpoint = tiny.load_reference(original).requires_grad_(False), tiny.open_path(folder)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            weight = checkpoint.quant_config.fused(name, checkpoint.matrix(name, torch.device("cpu")))
            module.weight.copy_(weight.dequantize())
    return model


def tapped(engine):
    """Op -> [tokens, width] of the last layer, over a prefill and then decode."""
    seen = {}

    def tap(op, layer, output):
        if layer == 1:
            seen.setdefault(op, []).append(output.float().cpu().clone())
        return output

    session = engine.open([len(TOKENS)])
    session.prefill(0, TOKENS[:-STEPS], STEPS, tap)
    for token in TOKENS[-STEPS:]:
        session.decode([0], torch.tensor([token], device=engine.device), tap)
    return {op: torch.cat(rows) for op, rows in seen.items()}


@pytest.mark.parametrize("scheme", [*(case[2] for case in CASES.values()), ("int8_static", 0.02)], ids=str)
def test_each_schemes_values_are_the_tables(scheme, device):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(64, 200, generator=generator) * 2 ** torch.randn(64, 200, generator=generator).mul(3)
    torch.testing.assert_close(
        InputScheme(*scheme).round(x.to(device)).cpu(), round_input(x, *scheme), rtol=1e-6, atol=0
    )
    assert not InputScheme(*scheme).round(torch.zeros(1, 200, device=device)).any()
    assert InputScheme(*scheme).round(torch.full((1, 200), torch.nan, device=device)).isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_each_product_equals_transformers(case, original, tmp_path, device):
    """From the same input: end to end, a last bit moves a code, and that soon moves all others."""
    layout, policy, scheme = CASES[case]
    engine = open_engine(write_quantized(original, tmp_path, layout), device, policy)
    assert {each.activations for each in engine.placements if each.layer is not None} == {scheme[0]}
    seen, model = tapped(engine), reference_of(original, tmp_path)
    round_inputs(model, *scheme)
    # A GPU's prefill rounds the weights to bf16.
    limit = 1e-5 if device.type == "cpu" else 4e-3
    for role, (source, block, parts) in ROLES.items():
        modules = [model.get_submodule(f"model.layers.1.{block}.{part}_proj") for part in parts]
        assert relative_error(seen[role], torch.cat([each(seen[source]) for each in modules], 1)) < limit
    gate, up = seen["gate_up"].chunk(2, 1)
    expected = model.model.layers[1].mlp.down_proj(torch.nn.functional.silu(gate) * up)
    assert (seen["down"] - expected).norm() / expected.norm() < limit


@pytest.mark.parametrize(
    ("formats", "schemes", "experts", "suits"),
    [
        ("row_fp8", [("fp8_token",)] * 3, 1, True),
        ("row_fp8+tile_fp8", [("fp8_group",)] * 2, 1, True),
        ("row_fp8", [("fp8_static", 1.0)] * 2 + [("fp8_static", 2.0)] * 2, 2, True),
        ("row_fp8", [("fp8_static", 1.0), ("fp8_static", 2.0)] * 2, 2, False),
        ("row_fp8", [("fp8_token",), ("fp8_group",)], 2, False),
        ("row_fp8", [("fp8_token",), ("bf16",)], 1, False),
        ("row_fp8", [("int8_token",)], 1, False),
        ("block_fp8", [("fp8_group", None, 16)], 1, False),
        ("row_fp8+nvfp4", [("fp8_token",)] * 2, 1, False),
    ],
)
def test_the_fp8_kernel_takes_only_what_one_rounding_serves(formats, schemes, experts, suits):
    assert suits_fp8(formats.split("+"), [InputScheme(*each) for each in schemes], experts) == suits


@pytest.mark.parametrize("layout", ["hf_fp8", "hf_fp8_32x16"])
def test_a_part_that_is_left_alone_keeps_its_input(layout, original, tmp_path, device):
    skipped = "model.layers.1.self_attn.k_proj"
    seen = tapped(open_engine(write_quantized(original, tmp_path, layout, [skipped]), device))
    attention, x = reference_of(original, tmp_path).model.layers[1].self_attn, seen["attn_norm"]
    rounded = round_input(x, "fp8_group", group=128 if layout == "hf_fp8" else 16)
    expected = torch.cat((attention.q_proj(rounded), attention.k_proj(x), attention.v_proj(rounded)), 1)
    assert relative_error(seen["qkv"], expected) < 4e-3


@pytest.mark.parametrize("calibrated", [False, True])
def test_attention_over_an_fp8_cache_equals_transformers(calibrated, original, tmp_path, device):
    folder = with_cache_scales(original, tmp_path) if calibrated else original
    scales = SCALES if calibrated else [[1.0, 1.0]] * 3
    engine = open_engine(folder, device, Policy(kv_cache="fp8"))
    seen = tapped(engine)
    q, k = seen["rope"].view(1, len(TOKENS), 8, 32).transpose(1, 2).split((6, 2), 1)
    v = seen["qkv"][:, -64:].view(1, len(TOKENS), 2, 32).transpose(1, 2)
    assert relative_error(seen["attention"], fp8_attention(q, k, v, scales)[0].flatten(1)) < 4e-3

    model = reference_of(original, folder)
    plain = model(torch.tensor([TOKENS])).logits[0, -STEPS - 1 :]
    round_cache(model, scales)
    expected = model(torch.tensor([TOKENS])).logits[0, -STEPS - 1 :]
    share = 0.3 if calibrated else 0.9
    assert (forced_logits(engine, [TOKENS], STEPS)[0] - expected).norm() < share * (plain - expected).norm()


def test_an_fp8_cache_takes_half_the_bytes(original, device):
    policies = Policy(), Policy(kv_cache="fp8")
    plain, fp8 = (open_engine(original, device, policy) for policy in policies)
    token = 2 * 2 * 2 * 32  # layers, key and value, heads, width
    assert (plain.cache_bytes_read(10), fp8.cache_bytes_read(10)) == (20 * token, 10 * token)
    assert fp8.open([32]).cache.pool.nbytes == 32 * token
    footprint = NativeBackend().footprint(tiny.open_path(original), policies, device, [32])
    assert footprint.cache_bytes == 3 * 32 * token


@pytest.mark.parametrize("declared", [True, False])
def test_fused_parts_share_the_largest_fp8_scale_unless_weight_only(declared, original, tmp_path):
    folder = write_quantized(original, tmp_path, "modelopt_fp8" if declared else "ct_fp8_tensor")
    stored = load_file(folder / "model.safetensors")
    names = [f"model.layers.0.self_attn.{part}_proj.weight" for part in "qkv"]
    expected = torch.cat([stored[name].float() * stored[f"{name}_scale"] for name in names])
    largest = max(stored[f"{name}_scale"] for name in names)
    shared = nearest(expected.half().float() / largest, E4M3) * largest
    assert not torch.equal(shared.bfloat16(), expected.bfloat16())
    found = open_engine(folder, "cpu").values("qkv", 0)
    assert torch.equal(found, (shared if declared else expected).bfloat16())


@pytest.mark.slow
@pytest.mark.parametrize("case", [*CASES, "fp8_cache", "all_at_once"])
def test_logits_have_the_same_bits_in_any_batch(case, original, tmp_path, device):
    if case in CASES:
        folder, policy = write_quantized(original, tmp_path, CASES[case][0]), CASES[case][1]
    elif case == "fp8_cache":
        folder, policy = with_cache_scales(original, tmp_path), Policy(kv_cache="fp8")
    else:
        folder, policy = original, everywhere("block_fp8", activations="fp8_group", kv_cache="fp8")
    engine = open_engine(folder, device, policy)
    sequences = [random_tokens(STEPS + 1 + 9 * index, seed=index) for index in range(17)]
    together = forced_logits(engine, sequences, STEPS)
    assert together.isfinite().all()
    for chosen in ([16], [3, 0], [15, 2, 9, 4, 7]):
        assert same_bits(forced_logits(engine, [sequences[i] for i in chosen], STEPS), together[chosen])
