"""An export runs as the candidate did, here and in transformers."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support.driving import everywhere, relative_error, same_bits
from support.exporting import assert_same_logits, export, logits, transformers_logits
from support.planted import run_gate
from support.searches import format_of, run_search
from support.tiny import edit_json, open_path
from support.tiny_integers import awq, gptq, write_integers
from support.tiny_quantized import cache_scales, edit_tensors, write_quantized

from gates.export import folder
from gates.results.export import RECORD_FILE
from gates.results.schema import validate
from gates.settings.policy import ROLES, RoleFormats
from gates.settings.side import SideSettings

MIX = SideSettings(
    weights=RoleFormats(qkv="nvfp4", attn_out="row_fp8", gate_up="int8", down="int4"),
    layers={1: {"qkv": "tile_fp8", "attn_out": "bf16", "gate_up": "mxfp4"}},
)
MXFP4_ALLOWED = {"gate__allow": ["mxfp4_inputs"]}
POLICIES = {
    "mix": MIX,
    "nvfp4": everywhere("nvfp4"),
    "int4": everywhere("int4"),
    "fp8_w8a8": everywhere("row_fp8", "bf16", activations="fp8_token", kv_cache="fp8"),
    "int8_w8a8": everywhere("int8", activations="int8_token"),
    "tiles_w8a8": SideSettings(weights=RoleFormats(qkv="tile_fp8"), activations="fp8_group"),
    "cache_alone": SideSettings(kv_cache="fp8"),
    "plain": SideSettings(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", POLICIES)
def test_an_export_gives_the_judged_logits_bit_for_bit(model, tmp_path, name, device):
    result = export(model, tmp_path / "out", POLICIES[name], device=str(device), **MXFP4_ALLOWED)
    assert validate(result)["verdict"] == "promote"
    assert result["control"] == (name == "plain")
    assert_same_logits(model, POLICIES[name], tmp_path / "out", device)


def test_gating_the_export_repeats_the_figures_and_finds_its_files_alike(tied, tmp_path):
    first = export(tied, tmp_path / "out", MIX, **MXFP4_ALLOWED)
    again = export(tied, tmp_path / "again", SideSettings(checkpoint=str(tmp_path / "out")), **MXFP4_ALLOWED)
    assert again["gates"]["quality"]["mean_kl"] == first["gates"]["quality"]["mean_kl"] > 0
    assert again["gates"]["artifact"]["differences"] == []
    record = json.loads((tmp_path / "out" / RECORD_FILE).read_text())
    assert (record["verdict"], record["fingerprints"]) == ("promote", first["fingerprints"])
    assert (
        record["export"]["fingerprint"] == again["candidate"]["fingerprint"] == again["export"]["fingerprint"]
    )
    assert "Name a river" not in json.dumps(record)
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (tied / name).read_bytes()


@pytest.mark.parametrize(("head", "stays_tied"), [("bf16", True), ("int8", False)])
def test_transformers_loads_it_and_computes_the_same(tied, tmp_path, head, stays_tied):
    export(tied, tmp_path / "out", replace(MIX, head=head), **MXFP4_ALLOWED)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["tie_word_embeddings"] == stays_tied
    theirs = transformers_logits(tmp_path / "out")
    assert relative_error(theirs, logits(tmp_path / "out")) < relative_error(theirs, logits(tied)) / 4


def test_scales_are_those_that_vllm_keeps(model, tmp_path):
    export(model, tmp_path / "out", MIX, **MXFP4_ALLOWED)
    tensors = load_file(tmp_path / "out" / "model.safetensors")
    original = load_file(model / "model.safetensors")
    parts = [f"model.layers.0.self_attn.{part}_proj" for part in "qkv"]
    (divisor,) = {tensors[f"{part}.weight_global_scale"].item() for part in parts}
    assert divisor == pytest.approx(
        6 * 448 / max(original[f"{part}.weight"].abs().max().item() for part in parts)
    )
    for module in ("0.self_attn.o_proj", "1.self_attn.q_proj", "0.mlp.up_proj", "0.mlp.down_proj"):
        assert tensors[f"model.layers.{module}.weight_scale"].dtype == torch.bfloat16


def test_a_stored_checkpoint_keeps_its_static_and_cache_scales(model, tmp_path):
    source = write_quantized(model, tmp_path / "source", "modelopt_fp8")
    edit_tensors(source, cache_scales(2, q=[0.5, 0.25], k=[0.03, 0.05], v=0.02))
    policy = SideSettings(checkpoint=str(source), kv_cache="fp8")
    result = export(model, tmp_path / "out", policy)
    assert result["candidate"]["arithmetic"]["activations"] == "fp8_static"
    assert_same_logits(source, policy, tmp_path / "out")


def test_a_multiplier_that_no_divisor_gives_is_moved_before_it_is_judged(model, tmp_path):
    source = write_quantized(model, tmp_path / "source", "modelopt_nvfp4")
    scales = torch.linspace(1e-4, 2e-4, 100)
    odd = scales[1 / (1 / scales) != scales][0]
    names = [name for name in load_file(source / "model.safetensors") if name.endswith("weight_scale_2")]
    edit_tensors(source, {name: odd.clone() for name in names})
    policy = SideSettings(checkpoint=str(source), activations="bf16")
    export(model, tmp_path / "out", policy)
    assert_same_logits(source, policy, tmp_path / "out")


def test_a_float16_source_is_declared_as_it_ran_and_its_wider_norms_are_named(model, tmp_path):
    source = shutil.copytree(model, tmp_path / "source")
    edit_json(source / "config.json", dtype="float16")
    edit_tensors(source, {"model.norm.weight": lambda norm: norm.half() * 1.001})
    result = export(source, tmp_path / "out", MIX, **MXFP4_ALLOWED)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dtype"] == "bfloat16"
    assert any("1 tensor" in each and "model.norm.weight" in each for each in result["warnings"])
    assert_same_logits(source, MIX, tmp_path / "out")


def test_shards_stay_within_their_size(model, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "SHARD_BYTES", 200_000)
    result = export(model, tmp_path / "out", MIX, **MXFP4_ALLOWED)
    files = list((tmp_path / "out").glob("*.safetensors"))
    sizes = [sum(each.nbytes for each in load_file(file).values()) for file in files]
    assert len(sizes) > 2
    assert max(sizes) <= 200_000
    assert sum(sizes) == result["export"]["bytes"]
    assert {file.stat().st_mode for file in files} == {(tmp_path / "out" / "config.json").stat().st_mode}
    assert_same_logits(model, MIX, tmp_path / "out")


@pytest.mark.slow
def test_a_search_with_its_default_formats_exports_its_winner(tied, tmp_path):
    formats = ["lossless12", "block_fp8", "row_fp8", "nvfp4"]
    result = run_search(
        tied,
        tmp_path,
        export__path=str(tmp_path / "out"),
        search__formats=formats,
        gate__quality__max_mean_kl=0.02,
        gate__quality__max_relative_l2=None,
        gate__quality__max_abs_error=None,
    )
    assert result["verdict"] == "promote"
    assert "The search left out what vLLM could not load: lossless12, block_fp8." in result["notes"]
    assert {name for trial in result["search"]["trials"] for name in trial["formats"]} <= {
        "bf16",
        *formats[2:],
    }
    found = {layer: {role: format_of(result, role, layer) for role in ROLES} for layer in range(2)}
    stored = open_path(tmp_path / "out").quant_config.matrices.values()
    assert all(
        each.format == found[each.site[1]][each.site[0]] for each in stored if each.site[1] is not None
    )
    assert result["search"]["winner"]["policy"]["for_export"]
    assert_same_logits(tied, SideSettings(layers=found), tmp_path / "out")


def test_without_an_export_each_part_keeps_its_own_scale(model):
    policy = everywhere("nvfp4")
    assert not same_bits(logits(model, policy), logits(model, replace(policy, for_export=True)))
    assert "export" not in run_gate(model)


@pytest.mark.parametrize("config", [awq(group_size=32), gptq(group_size=64)], ids=["awq", "gptq"])
def test_stored_integers_keep_their_codes_scales_and_zero_points(model, tmp_path, config):
    write_integers(model, tmp_path / "source", config)
    policy = SideSettings(checkpoint=str(tmp_path / "source"))
    export(model, tmp_path / "out", policy)
    assert_same_logits(tmp_path / "source", policy, tmp_path / "out")
