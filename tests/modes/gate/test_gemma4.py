"""May the dense gate and up of a Gemma 4 be `fp8_int4`, beside experts that ModelOpt stored in NVFP4?"""

import shutil

import pytest
from support.planted import run_gate
from support.tiny import write_variant
from support.tiny_quantized import edit_tensors, write_gemma4_nvfp4

from gates.common.errors import InputError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    source = write_variant(tmp_path_factory.mktemp("bf16"), "gemma4_moe_wrapped")
    return write_gemma4_nvfp4(source, tmp_path_factory.mktemp("nvfp4"))


@pytest.mark.slow
def test_it_gets_a_verdict_with_its_experts_as_stored(folder, device):
    result = run_gate(folder, policy__weights__gate_up="fp8_int4", gate__name="quality", device=str(device))
    assert result["verdict"] == ("promote" if result["gates"]["quality"]["passed"] else "reject")
    assert result["gates"]["quality"]["mean_kl"] > 0
    assert result["gates"]["batch"]["bit_identical"]
    placements = result["candidate"]["placements"]
    assert {(each["role"], each["format"], each["activations"]) for each in placements} == {
        *((role, "bf16", "bf16") for role in ("qkv", "attn_out", "down", "router", "head")),
        ("gate_up", "fp8_int4", "bf16"),
        ("expert_gate_up", "nvfp4", "nvfp4"),
        ("expert_down", "nvfp4", "nvfp4"),
    }
    assert any("only its text decoder ran" in note for note in result["notes"])


def test_an_expert_without_its_input_scale_stops_the_run(folder, tmp_path):
    missing = "model.language_model.layers.1.experts.4.down_proj.input_scale"
    with pytest.raises(InputError, match=f"lacks the tensor {missing}"):
        run_gate(edit_tensors(shutil.copytree(folder, tmp_path / "copy"), {missing: None}))
