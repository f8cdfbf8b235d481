"""Rounded inputs and the fp8 cache in the transformers engine, against the own engine and by hand."""

import functools
from dataclasses import replace

import pytest
import torch
from support.driving import breakpoint_outputs, everywhere, open_engine, random_tokens, relative_error
from support.planted import run_gate
from support.tiny import load_reference, write_checkpoint
from support.tiny_quantized import edit_tensors, write_quantized

from gates.common.errors import InputError
from gates.engines.transformers.engine import TransformersEngine
from gates.engines.transformers.model import open_transformers
from gates.settings.model import ModelSettings
from gates.settings.policy import Policy

SMALL = {"hidden_size": 48, "intermediate_size": 160, "num_hidden_layers": 2, "pad_token_id": 0}
FAMILIES = {
    "llama": {},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "sliding_window": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt2": {},
    "bloom": {},
    "mamba": {},
    "deepseek_v3": {"num_key_value_heads": 6, "q_lora_rank": 16, "kv_lora_rank": 16},
}
TOKENS = random_tokens(12)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(
        lambda family: write_checkpoint(tmp_path_factory.mktemp(family), family, **SMALL | FAMILIES[family])
    )


def engine_of(folder, policy, device="cpu"):
    return TransformersEngine(
        open_transformers(ModelSettings(path=str(folder))), policy, torch.device(device)
    )


outputs = functools.partial(breakpoint_outputs, TOKENS)


def distance(actual, expected):
    return (torch.dist(actual.cpu(), expected.cpu()) / expected.cpu().norm()).item()


def e4m3(x, scale):
    return (x.bfloat16().float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def by_token(x):
    return e4m3(x, x.bfloat16().float().abs().amax(-1, keepdim=True) / 448)


@pytest.mark.parametrize(
    ("layout", "policy", "op"),
    [
        *((None, everywhere("row_fp8", activations=name), "qkv") for name in ("fp8_token", "fp8_group")),
        (None, everywhere("row_fp8", activations="nvfp4"), "gate_up"),
        (None, everywhere("row_fp8", activations="int8_token"), "attn_out"),
        (None, Policy(kv_cache="fp8"), "attention"),
        ("modelopt_fp8", Policy(), "qkv"),
        ("modelopt_nvfp4", Policy(), "gate_up"),
        ("hf_fp8", Policy(), "attn_out"),
    ],
)
def test_each_operation_is_the_own_engines(folder_of, tmp_path, layout, policy, op, device):
    folder = write_quantized(folder_of("llama"), tmp_path, layout) if layout else folder_of("llama")
    own, engine = open_engine(folder, device, policy), engine_of(folder, policy, device)
    expected = outputs(own)
    rounded = outputs(engine, expected)
    plain = outputs(engine_of(folder, replace(policy, activations="bf16", kv_cache="bf16"), device), expected)
    for phase in ("prefill", "decode"):
        key = phase, op, 1
        assert distance(rounded[key], expected[key]) < distance(plain[key], expected[key]) / 2
    assert max(distance(rounded[key], expected[key]) for key in rounded if key[1] != "down") < 0.02

    def said(placements):
        return {(each.role, each.layer, each.phase, each.activations, each.kv_cache) for each in placements}

    assert said(engine.placements) == said(own.placements)


def block_of(engine, folder):
    """Layer 1's routed block as transformers loads it on the CPU, with the weights that the engine runs."""
    block = load_reference(folder).model.layers[1].mlp
    for name, experts in engine.experts()[1].items():
        block.get_parameter(name.removeprefix("mlp.")).data = torch.stack(list(experts)).cpu()
    return block


def mixture(block, x, round_up, round_down):
    """The experts' weighted sum, token by token."""
    _, weights, chosen = block.gate(x)
    total = torch.zeros_like(x)
    for row, (shares, experts) in enumerate(zip(weights, chosen.tolist(), strict=True)):
        for share, expert in zip(shares, experts, strict=True):
            gate, up = (block.experts.gate_up_proj[expert] @ round_up(x[row], expert)).chunk(2)
            inner = round_down(torch.nn.functional.silu(gate) * up, expert)
            total[row] += share * (block.experts.down_proj[expert] @ inner)
    return total


@torch.no_grad()
def test_each_expert_rounds_its_own_input(folder_of, device):
    engine = engine_of(folder_of("mixtral"), everywhere("row_fp8", activations="fp8_token"), device)
    # On the CPU: CUDA divides by a number through its reciprocal, which moves a scale and breaks ties.
    seen, plain = outputs(engine), block_of(engine, folder_of("mixtral"))
    for phase in ("prefill", "decode"):
        x, actual = seen[phase, "mlp_norm", 1].cpu(), seen[phase, "experts", 1]
        expected = mixture(plain, x, *[lambda x, expert: by_token(x)] * 2)
        assert distance(actual, expected) < 5e-3 < 2e-2 < distance(actual, plain(x[None])[0])


@torch.no_grad()
def test_fp8_experts_share_their_largest_static_scale(folder_of, tmp_path):
    folder = write_quantized(folder_of("qwen3_moe"), tmp_path, "modelopt_fp8")
    scales = {
        f"model.layers.1.mlp.experts.{expert}.{part}_proj.input_scale": torch.tensor(0.001 * (1 + expert))
        for expert in range(4)
        for part in ("gate", "up", "down")
    }
    engine = engine_of(edit_tensors(folder, scales), Policy())
    seen, block = outputs(engine), block_of(engine, folder_of("qwen3_moe"))
    expected = mixture(block, seen["prefill", "mlp_norm", 1], *[lambda x, expert: e4m3(x, 0.004)] * 2)
    assert distance(seen["prefill", "experts", 1], expected) < 5e-3


def test_nvfp4_experts_keep_their_own_scales(folder_of, tmp_path):
    folder = write_quantized(folder_of("qwen3_moe"), tmp_path, "modelopt_nvfp4")
    engine = engine_of(folder, Policy())
    before = outputs(engine)
    edit_tensors(folder, {"model.layers.1.mlp.experts.2.down_proj.input_scale": torch.tensor(1e-6)})
    after = outputs(engine_of(folder, Policy()))
    chosen = engine.decoder.module.model.layers[1].mlp.gate(before["prefill", "mlp_norm", 1])[2]
    changed = (before["prefill", "experts", 1] != after["prefill", "experts", 1]).any(1)
    assert changed.tolist() == (chosen == 2).any(1).tolist()
    assert 0 < changed.sum() < len(changed)


@pytest.mark.parametrize("family", ["gpt_oss", "gpt2"])
@pytest.mark.parametrize("setting", [{"activations": "fp8_token"}, {"kv_cache": "fp8"}])
def test_other_families_round_in_both_phases(folder_of, family, setting):
    policy = everywhere("row_fp8", head="bf16")
    plain = outputs(engine_of(folder_of(family), policy))
    rounded = outputs(engine_of(folder_of(family), replace(policy, **setting)), plain)
    op = "attention" if "kv_cache" in setting else "down" if family == "gpt2" else "experts"
    for phase in ("prefill", "decode"):
        assert 0.01 < relative_error(rounded[phase, op, 1], plain[phase, op, 1]) < 0.4


@pytest.mark.parametrize("family", ["bloom", "mamba", "deepseek_v3"])
def test_a_cache_that_cannot_be_reproduced_stops_the_run(folder_of, family):
    with pytest.raises(InputError, match="fp8 cache cannot be reproduced"):
        engine_of(folder_of(family), Policy(kv_cache="fp8"))


def test_experts_whose_products_are_not_found_stop_the_run(folder_of, monkeypatch):
    def gathered(self, x, chosen, weights):
        return x + self.down_proj[chosen].sum()

    experts = load_reference(folder_of("mixtral")).model.layers[0].mlp.experts
    monkeypatch.setattr(type(experts), "forward", gathered)
    with pytest.raises(InputError, match=r"experts .* cannot be rounded"):
        outputs(engine_of(folder_of("mixtral"), everywhere("row_fp8", activations="fp8_token")))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_gate_sees_the_rounding_and_no_fault_in_its_batches(folder_of, family, device):
    settings = {"model__engine": "transformers", "gate__name": "quality", "device": str(device)}
    settings |= {f"policy__weights__{role}": "fp8_int4" for role in ("qkv", "gate_up", "down")}
    rounding = {"policy__activations": "nvfp4", "policy__kv_cache": "fp8"}
    plain, rounded = (run_gate(folder_of(family), **settings | each)["gates"] for each in ({}, rounding))
    assert rounded["quality"]["mean_kl"] > 100 * plain["quality"]["mean_kl"]
    assert rounded["batch"]["candidate"]["bit_identical"]


def test_the_noise_floors_reference_runs_the_stored_arithmetic(folder_of, tmp_path):
    folder = write_quantized(folder_of("llama"), tmp_path, "modelopt_fp8")
    edit_tensors(folder, {"model.layers.1.mlp.down_proj.input_scale": torch.tensor(1e-4)})
    result = run_gate(folder, gate__noise_floor=True, gate__name="quality", policy__activations="bf16")
    floor = result["noise_floor"]
    assert floor["baseline"]["mean_kl"] < floor["candidate"]["mean_kl"] / 5
