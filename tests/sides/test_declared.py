"""Runs of checkpoints that declare their activations or their cache."""

import json
import math

import pytest
import torch
from support import tiny
from support.planted import plant, run_gate, settings_for
from support.tiny_quantized import LAYOUTS, cache_scales, edit_tensors, write_quantized

from gates.common.errors import InputError
from gates.report.outcome import title
from gates.sides.job import open_job

UP, ATTENTION = "model.layers.1.mlp.up_proj", "model.layers.1.self_attn"
FP8_CACHE = {"kv_cache_quant_algo": "FP8"}
# A tiny model's logits are flat, so KL alone decides.
BY_KL = {"gate__name": "quality", "gate__quality__min_top1_agreement": 0.0}
BY_KL |= {"gate__quality__min_top10_overlap": 0.0, "gate__quality__max_relative_l2": 10.0}
BY_KL |= {"gate__quality__max_abs_error": 100.0, "gate__quality__max_mean_kl": 0.2}
BY_KL |= {"prompts__texts": [f"Count to {index}." for index in range(24)], "generation__batch_size": 24}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


def calibrated(original, folder, changes=None):
    write_quantized(original, folder, "modelopt_fp8", **FP8_CACHE)
    return edit_tensors(folder, cache_scales(2, k=0.05, v=0.05) | (changes or {}))


def compressed(original, folder, inputs=None, **config):
    group = LAYOUTS["ct_fp8_row"][1]["config_groups"]["group_0"] | {"input_activations": inputs}
    return write_quantized(original, folder, "ct_fp8_row", config_groups={"a": group}, **config)


def candidate_of(model, **overrides):
    return open_job(settings_for(model, **overrides), model).candidate.arithmetic


@pytest.mark.slow
@pytest.mark.parametrize(
    "clipped", [None, "model.layers.0.mlp.down_proj.input_scale", f"{ATTENTION}.v_scale"]
)
def test_a_static_scale_that_clips_is_rejected(clipped, original, tmp_path):
    folder = calibrated(original, tmp_path, clipped and {clipped: torch.tensor(1e-4)})
    result = run_gate(original, policy__checkpoint=str(folder), policy__name="x", **BY_KL)
    assert result["verdict"] == ("reject" if clipped else "promote"), result["summary"]
    ran = {"weights": "row_fp8", "activations": "fp8_static", "kv_cache": "fp8"}
    assert result["candidate"]["arithmetic"] == ran
    assert title(result).startswith("x (row_fp8 weights, fp8_static activations, fp8 cache) against bf16 on")
    if clipped:
        off = {"policy__activations": "bf16", "policy__kv_cache": "bf16"}
        assert run_gate(original, policy__checkpoint=str(folder), **off, **BY_KL)["verdict"] == "promote"


@pytest.mark.parametrize("value", [math.nan, math.inf, 0.0, -0.1, None])
@pytest.mark.parametrize("name", [f"{UP}.input_scale", f"{ATTENTION}.k_scale", f"{ATTENTION}.v_scale"])
def test_a_bad_or_missing_scale_is_refused_by_name(name, value, original, tmp_path):
    folder = calibrated(original, tmp_path, {name: None if value is None else torch.tensor(value)})
    with pytest.raises(InputError, match=name):
        run_gate(original, policy__checkpoint=str(folder))


@pytest.mark.parametrize("spelling", ["k_proj.{}_scale", "attn.{}_scale", "{}_proj.output_scale"])
def test_each_makers_name_of_a_cache_scale_is_read(spelling, original, tmp_path):
    scales = {
        f"model.layers.{layer}.self_attn.{spelling.format(part)}": torch.tensor(scale + layer)
        for layer in range(2)
        for part, scale in (("k", 0.5), ("v", 0.25))
    }
    edit_tensors(write_quantized(original, tmp_path, "modelopt_fp8", **FP8_CACHE), scales)
    cache = candidate_of(tmp_path).caches[1]
    assert (cache.q, cache.k, cache.v) == ((1,), (1.5,), (1.25,))


def test_only_a_cache_that_is_cast_may_have_no_scales(original, tmp_path):
    cast = write_quantized(original, tmp_path / "a", "modelopt_fp8", **FP8_CACHE)
    assert candidate_of(cast).caches[0].k == (1,)
    static = compressed(original, tmp_path / "b", kv_cache_scheme={"type": "float", "num_bits": 8})
    with pytest.raises(InputError, match=r"lacks the tensor model.layers.0.self_attn.k_scale"):
        candidate_of(static)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "config", "message"),
    [
        ("activations", {"inputs": {"type": "int", "symmetric": False}}, "asymmetric int8"),
        ("activations", {"inputs": {"type": "float", "num_bits": 4, "group_size": 32}}, "group_size=32"),
        ("kv_cache", {"kv_cache_scheme": {"type": "int", "num_bits": 8}}, "KV cache in int8"),
    ],
)
def test_a_scheme_that_is_not_reproduced_stops_the_run(setting, config, message, original, tmp_path):
    folder = compressed(original, tmp_path, **config)
    with pytest.raises(InputError, match=f"{message}.*cannot be reproduced.*policy.{setting}=bf16"):
        run_gate(original, policy__checkpoint=str(folder))
    assert run_gate(original, policy__checkpoint=str(folder), **{f"policy__{setting}": "bf16"})["gates"]


def test_fused_parts_share_the_largest_input_scale(original, tmp_path):
    folder = calibrated(original, tmp_path, {f"{UP}.input_scale": torch.tensor(0.5)})
    inputs = candidate_of(folder).inputs
    assert [scheme.scale for scheme in inputs["gate_up", 1, "decode"]] == [0.5, 0.5]
    assert inputs["down", 1, "decode"][0].scale == pytest.approx(64 / 448)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "scale"), [("ct_nvfp4", "global_scale"), ("modelopt_nvfp4", "scale_2")])
def test_unequal_global_scales_reject_unless_allowed(layout, scale, original, tmp_path):
    folder = write_quantized(original, tmp_path, layout)
    loose = BY_KL | {"policy__checkpoint": str(folder), "gate__quality__max_mean_kl": 10.0}
    healthy = run_gate(original, **loose)
    assert healthy["verdict"] == "promote", healthy["summary"]
    edit_tensors(folder, {f"{UP}.weight_{scale}": lambda value: value * 1.01})
    result = run_gate(original, **loose)
    (difference,) = result["gates"]["artifact"]["differences"]
    assert (result["verdict"], difference["name"]) == ("reject", "fused_scales")
    assert f"{UP}.weight_{scale}" in difference["summary"]
    assert result["gates"]["quality"]["passed"]
    assert run_gate(original, **loose, gate__allow=["fused_scales"])["verdict"] == "promote"


def test_ignored_layers_is_read_as_ignore(original, tmp_path):
    folder = compressed(original, tmp_path, ignore=None, ignored_layers=["lm_head"])
    assert tiny.open_path(folder).quant_config.matrices["lm_head"].format == "bf16"


def test_a_policy_counts_by_what_it_comes_to(original, tmp_path):
    folder = compressed(original, tmp_path, {"type": "float", "strategy": "token", "dynamic": True})
    stored = candidate_of(folder)
    assert candidate_of(folder, policy__activations="fp8_token", policy__kv_cache="bf16") == stored
    for change in ({"policy__activations": "bf16"}, {"policy__kv_cache": "fp8"}):
        assert candidate_of(folder, **change).definition() != stored.definition()
        result = run_gate(folder, **change, **BY_KL)
        assert not result["control"]
        assert result["gates"]["quality"]["mean_kl"] > 0
    assert candidate_of(folder, policy__weights__down="row_fp8").inputs == stored.inputs
    changed = candidate_of(folder, policy__weights__down="block_fp8").inputs
    assert {role for role, _, _ in changed} == {"qkv", "attn_out", "gate_up"}


def test_a_named_scheme_needs_a_lossy_matrix(original):
    named = {"policy__activations": "int8_token"}
    with pytest.raises(InputError, match="activations=int8_token would change nothing"):
        run_gate(original, **named, policy__weights__qkv="lossless12")
    inputs = candidate_of(original, **named, policy__weights__down="row_fp8", policy__head="row_fp8").inputs
    assert {role for role, _, _ in inputs} == {"down"}


@pytest.mark.parametrize("field", ["activations", "kv_cache"])
def test_an_engine_that_skips_the_rounding_is_refused(field, original, tmp_path, monkeypatch):
    def skip(engine):
        setattr(next(each for each in engine.placements if each.role == "qkv"), field, "bf16")

    plant(monkeypatch, skip)
    with pytest.raises(InputError, match=f"policy.{field}=bf16"):
        run_gate(original, policy__checkpoint=str(calibrated(original, tmp_path)))


@pytest.mark.parametrize("version", [1, 2])
def test_tokens_made_without_the_declared_rounding_are_refused(version, original, tmp_path):
    folder, file = calibrated(original, tmp_path / "declared"), tmp_path / "tokens.json"
    weights_only = write_quantized(original, tmp_path / "plain", "ct_fp8_tensor")
    run_gate(weights_only, gate__save_baseline_tokens=str(file), generation__max_new_tokens=24)
    stored = json.loads(file.read_text())
    stored["conditions"]["checkpoint"] = tiny.open_path(folder).fingerprint()
    against = {"gate__baseline_tokens": str(file), "generation__max_new_tokens": 24}

    file.write_text(json.dumps(stored | {"version": version}))
    with pytest.raises(InputError, match=f"other rounding.*gate.save_baseline_tokens={file}$"):
        run_gate(folder, **against)
