"""Quantized checkpoints through the whole gate."""

import pytest
import torch
from support.gguf_writer import write_gguf
from support.tiny import load_reference, open_path
from support.tiny_quantized import write_quantized

from gates.engines.native.engine import NativeEngine
from gates.engines.native.weights import WeightStore
from gates.launch.modes import run
from gates.settings.gate import GateSettings, ThroughputSettings
from gates.settings.generation import GenerationSettings
from gates.settings.model import ModelSettings
from gates.settings.policy import RoleFormats
from gates.settings.prompts import PromptSettings
from gates.settings.run import Settings
from gates.settings.side import SideSettings

UP, KEYS = "model.layers.1.mlp.up_proj", "model.layers.0.self_attn.k_proj"
PACKED = {
    "hf_fp8": "tile_fp8",
    "hf_fp8_1x128": "block_fp8",
    "ct_fp8_tensor": "row_fp8",
    "ct_nvfp4": "nvfp4",
    "modelopt_nvfp4": "nvfp4",
}


def gate(model, policy, device, folder):
    settings = Settings(
        device=str(device),
        model=ModelSettings(path=str(model)),
        policy=policy,
        prompts=PromptSettings(texts=["One", "Two and two make", "A third prompt, longer than one page."]),
        generation=GenerationSettings(max_new_tokens=6, batch_size=7, stop_at_eos=False),
        gate=GateSettings(name="quality", throughput=ThroughputSettings(enabled=False)),
    )
    return run(settings, folder)


def formats(result, role):
    return {each["format"] for each in result["candidate"]["placements"] if each["role"] == role}


@pytest.mark.slow
@pytest.mark.parametrize("layout", PACKED)
def test_stored_codes_pass_the_batch_gate_bit_for_bit(layout, original, tmp_path, device):
    quantized = write_quantized(original, tmp_path / "quantized", layout)
    result = gate(original, SideSettings(checkpoint=str(quantized)), device, tmp_path)
    assert result["gates"]["batch"]["passed"]
    assert result["gates"]["batch"]["bit_identical"]
    assert formats(result, "qkv") == formats(result, "gate_up") == {PACKED[layout]}
    assert result["gates"]["quality"]["mean_kl"] > 1e-3
    assert not result["control"]


@pytest.mark.slow
@pytest.mark.parametrize("skip", [(), (UP, KEYS)], ids=["whole", "mixed"])
@pytest.mark.parametrize("layout", [*PACKED, "hf_fp8_48x80"])
def test_logits_equal_transformers_on_the_dequantized_weights(layout, skip, original, tmp_path, device):
    checkpoint = open_path(write_quantized(original, tmp_path, layout, skip, ignore=["lm_head", *skip]))
    reference = load_reference(original).requires_grad_(False)
    for name, module in reference.named_modules():
        if name.endswith("_proj"):
            module.weight.copy_(checkpoint.matrix(name, torch.device("cpu")).dequantize())
    tokens = list(range(40, 60))
    expected = reference(torch.tensor([tokens])).logits[0, -2:]
    session = NativeEngine(WeightStore(checkpoint, device), SideSettings(activations="bf16")).open(
        [len(tokens)]
    )
    prefilled = session.prefill(0, tokens[:-1], 1).logits.clone()
    decoded = session.decode([0], torch.tensor(tokens[-1:], device=device)).logits
    logits = torch.cat((prefilled, decoded)).cpu()
    assert (logits - expected).norm() / expected.norm() < 0.02


@pytest.mark.slow
def test_a_policy_on_an_nvfp4_model_quantizes_only_its_role_again(original, tmp_path, device):
    quantized = write_quantized(original, tmp_path / "quantized", "modelopt_nvfp4")
    result = gate(quantized, SideSettings(weights=RoleFormats(gate_up="fp8_int4")), device, tmp_path)
    assert (formats(result, "gate_up"), formats(result, "down")) == ({"fp8_int4"}, {"nvfp4"})
    assert "quantized again" in " ".join(result["notes"])
    rounded = {each["role"] for each in result["candidate"]["placements"] if each["activations"] == "nvfp4"}
    assert rounded == {"qkv", "attn_out", "down"}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "verdict"), [("BF16", "promote"), ("Q4_0", "reject"), ("Q4_1", "reject")])
def test_a_gguf_file_is_gated_against_its_original(kind, verdict, original, tmp_path, device):
    path = write_gguf(original, tmp_path / "a.gguf", kind)
    result = gate(original, SideSettings(checkpoint=str(path)), device, tmp_path)
    assert result["verdict"] == verdict
    assert result["gates"]["quality"]["bit_identical"] == (kind == "BF16")
    assert result["candidate"]["dequantized"] == (kind == "Q4_1")


def test_a_dequantized_file_counts_its_own_bytes(original, tmp_path):
    path = write_gguf(original, tmp_path / "a.gguf", "Q4_1")
    tensors = pytest.importorskip("gguf").GGUFReader(path).tensors
    engine = NativeEngine(WeightStore(open_path(path), torch.device("cpu")), SideSettings())
    assert engine.format_bytes == sum(each.n_bytes for each in tensors) < engine.bytes_held / 3


@pytest.mark.slow
def test_a_named_scheme_reaches_the_quantized_matrices_of_a_gguf_file(original, tmp_path):
    path = write_gguf(original, tmp_path / "a.gguf", "Q4_0")
    result = gate(path, SideSettings(activations="int8_token"), "cpu", tmp_path)
    assert {each["activations"] for each in result["candidate"]["placements"] if each["layers"]} == {
        "int8_token"
    }
    assert result["gates"]["quality"]["mean_kl"] > 0
