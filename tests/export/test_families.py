"""Exports of mixtures, of fused matrices and of wrappers."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file
from support.driving import everywhere, relative_error, same_bits
from support.exporting import (
    TOKENS,
    assert_same_logits,
    export,
    logits,
    overridden,
    refusal,
    starts,
    transformers_logits,
)
from support.searches import format_of, run_search
from support.tiny import edit_json, open_path, write_variant
from support.tiny_quantized import cache_scales, edit_tensors, write_gemma4_nvfp4, write_quantized

from gates.engines.transformers.engine import TransformersEngine
from gates.export import tensors
from gates.settings.policy import RoleFormats
from gates.settings.side import SideSettings

SIZES = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 128, "num_hidden_layers": 2}
TWO_KINDS = {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 32}
OWN_SIZES = {
    "qwen3_moe": {"head_dim": 32, "moe_intermediate_size": 128, "num_experts": 3},
    "mixtral": {"num_local_experts": 3},
    "granitemoe": {"num_local_experts": 3},
    "gemma3_wrapped": TWO_KINDS,
    "gemma4_moe": TWO_KINDS | {"num_experts": 3},
    "gemma4_moe_wrapped": TWO_KINDS | {"num_experts": 3},
}


def experts(gate_up, down=None, qkv="bf16", **fields):
    return SideSettings(
        weights=RoleFormats(qkv, expert_gate_up=gate_up, expert_down=down or gate_up), **fields
    )


PLAIN_SECOND = {1: {"expert_gate_up": "bf16", "expert_down": "bf16"}}
CASES = {
    "qwen3_moe fp8": everywhere("row_fp8", "bf16", activations="fp8_token"),
    "qwen3_moe tiles": experts("tile_fp8", activations="fp8_group"),
    "qwen3_moe mxfp4": experts("mxfp4", qkv="int8", layers=PLAIN_SECOND),
    "qwen3_moe nvfp4": experts("nvfp4"),
    "mixtral int4": everywhere("int4", "bf16"),
    "granitemoe int8": everywhere("int8", layers=PLAIN_SECOND),
    "granitemoe plain": experts("bf16", qkv="int8", head="int8"),
    "gemma4_moe plain": experts("bf16", qkv="nvfp4"),
    "gemma4_moe_wrapped nvfp4": everywhere("nvfp4", "int8", layers=PLAIN_SECOND, kv_cache="fp8"),
    "gemma3_wrapped int8": everywhere("int8"),
    "mistral3_wrapped int8": everywhere("int8", "bf16"),
    "phi3_longrope mix": replace(everywhere("nvfp4", "bf16"), layers={1: {"qkv": "int4", "gate_up": "bf16"}}),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @cache
    def of(case, **sizes):
        name = case.split()[0]
        return write_variant(tmp_path_factory.mktemp(name), name, **SIZES | OWN_SIZES.get(name, {}) | sizes)

    return lambda case, **sizes: of(case.split()[0], **sizes)


@pytest.fixture(scope="module")
def exported(source, tmp_path_factory):
    @cache
    def of(case):
        folder = tmp_path_factory.mktemp("export") / "out"
        return folder, export(source(case), folder, CASES[case])

    return of


def stored(folder):
    return load_file(folder / "model.safetensors")


def group_of(folder, module):
    """The config's group for a module, by vLLM's rule for names. None is a plain module."""
    keys = json.loads((folder / "config.json").read_text())["quantization_config"]
    config = QuantizationConfig.model_validate(keys)

    def among(targets):
        return any(re.match(each[3:], module) if each[:3] == "re:" else each == module for each in targets)

    found = [group for group in config.config_groups.values() if among(group.targets)]
    assert len(found) + among(config.ignore) <= 1
    return found[0] if found else None


def decompressed(folder, module):
    group = group_of(folder, module)
    parts = {name.removeprefix(f"{module}."): each for name, each in stored(folder).items()}
    parts = {name: each for name, each in parts.items() if name.startswith("weight")}
    return BaseCompressor.get_value_from_registry(group.format).decompress(parts, group)["weight"]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_an_export_gives_the_judged_logits_bit_for_bit(source, exported, case):
    assert_same_logits(source(case), CASES[case], exported(case)[0])


@pytest.mark.parametrize(
    "case",
    [
        "qwen3_moe mxfp4",
        "mixtral int4",
        "granitemoe plain",
        "gemma4_moe plain",
        "gemma3_wrapped int8",
        "mistral3_wrapped int8",
        "phi3_longrope mix",
    ],
)
def test_transformers_loads_it_and_computes_the_same(exported, case):
    folder, _ = exported(case)
    assert relative_error(transformers_logits(folder), logits(folder)) < 0.03


@pytest.mark.parametrize(
    ("case", "block", "parts", "stacks", "limit"),
    [
        (
            "granitemoe int8",
            "model.layers.0.block_sparse_moe",
            ("gate_proj", "up_proj", "down_proj"),
            ("input_linear.weight", "output_linear.weight"),
            0.02,
        ),
        (
            "gemma4_moe_wrapped nvfp4",
            "model.language_model.layers.0",
            ("gate_proj", "up_proj", "down_proj"),
            ("experts.gate_up_proj", "experts.down_proj"),
            0.2,
        ),
    ],
)
def test_the_library_finds_each_quantized_expert_of_a_stack(
    source, exported, case, block, parts, stacks, limit
):
    folder, _ = exported(case)
    gate_up, down = (stored(source(case))[f"{block}.{stack}"] for stack in stacks)
    for expert in range(3):
        for part, original in zip(parts, [*gate_up[expert].chunk(2), down[expert]], strict=True):
            assert relative_error(decompressed(folder, f"{block}.experts.{expert}.{part}"), original) < limit
    for name in (f"{block.replace('layers.0', 'layers.1')}.{stack}" for stack in stacks):
        assert same_bits(stored(folder)[name], stored(source(case))[name])


# The names are those that vLLM looks up.
@pytest.mark.parametrize(
    ("case", "module", "bits"),
    [
        ("qwen3_moe fp8", "model.layers.1.mlp.experts.0.down_proj", 8),
        ("qwen3_moe fp8", "model.layers.1.mlp.gate", None),
        ("mixtral int4", "model.layers.0.block_sparse_moe.experts.0.gate_proj", 4),
        ("granitemoe int8", "model.layers.0.block_sparse_moe.experts.0.up_proj", 8),
        ("granitemoe int8", "model.layers.1.block_sparse_moe.experts.0.up_proj", None),
        ("gemma4_moe plain", "model.layers.1.self_attn.v_proj", 4),
        ("gemma4_moe_wrapped nvfp4", "language_model.model.layers.0.moe.experts.0.gate_proj", 4),
        ("gemma4_moe_wrapped nvfp4", "language_model.model.layers.1.moe.experts.0.gate_proj", None),
        ("gemma4_moe_wrapped nvfp4", "language_model.model.layers.1.mlp.gate_proj", 4),
        ("gemma4_moe_wrapped nvfp4", "language_model.lm_head", 8),
        ("gemma4_moe_wrapped nvfp4", "vision_tower.encoder.layers.0.self_attn.q_proj", None),
        ("phi3_longrope mix", "model.layers.0.mlp.gate_up_proj", 4),
    ],
)
def test_the_config_names_modules_as_vllm_does(exported, case, module, bits):
    group = group_of(exported(case)[0], module)
    assert (group and group.weights.num_bits) == bits


@pytest.mark.parametrize("case", ["granitemoe int8", "gemma4_moe_wrapped nvfp4", "qwen3_moe nvfp4"])
@pytest.mark.slow
def test_transformers_raises_on_experts_that_it_would_misload(exported, case):
    folder, _ = exported(case)
    with pytest.raises(ValueError, match="would misload these experts"):
        transformers_logits(folder)
    ours = TransformersEngine(open_path(folder), SideSettings(), torch.device("cpu"))
    assert relative_error(ours.open([9]).prefill(0, TOKENS[:7], 0).logits, logits(folder)[:, 0]) < 0.3


def test_mxfp4_experts_need_only_whole_groups(source, tmp_path):
    """vLLM pads them. These have 96 inner rows."""
    assert starts(source("gemma4_moe"), tmp_path / "out", experts("mxfp4"))


@pytest.mark.slow
def test_a_source_that_vllm_misloads_is_exported_as_one_that_it_loads(source, tmp_path):
    model = source("mixtral", old_names=False)
    assert open_path(model).serving_issues
    assert export(model, tmp_path / "out", CASES["mixtral int4"])["verdict"] == "promote"
    assert open_path(tmp_path / "out").serving_issues == ()


def test_gate_and_up_share_a_global_scale_within_each_expert(exported):
    found = stored(exported("gemma4_moe_wrapped nvfp4")[0])
    name = "model.language_model.layers.0.experts.{}.{}_proj.weight_global_scale"
    gates, ups = ([found[name.format(each, part)].item() for each in range(3)] for part in ("gate", "up"))
    assert gates == ups
    assert len(set(gates)) == 3


def test_a_search_changes_both_roles_of_the_experts_together(source, tmp_path):
    limits = {"gate__quality__max_mean_kl": 10.0, "search__formats": ["row_fp8", "int8"]}
    limits |= {"generation__max_new_tokens": 2, "generation__batch_size": 2, "prompts__texts": list("abcd")}
    result = run_search(source("mixtral"), tmp_path, export__path=str(tmp_path / "out"), **limits)
    matrices = open_path(tmp_path / "out").quant_config.matrices
    assert {each.format for name, each in matrices.items() if ".experts." in name} == {"int8"}
    assert format_of(result, "expert_gate_up", 0) == format_of(result, "expert_down", 0) == "int8"


def test_longrope_is_served_within_the_context_that_keeps_its_short_factors(exported):
    _, result = exported("phi3_longrope mix")
    assert result["export"]["serve_command"].endswith("--max-model-len 32")
    assert any("long factors" in each for each in result["warnings"])


@pytest.fixture
def wrapper(source, tmp_path):
    folder = shutil.copytree(source("gemma3_wrapped"), tmp_path / "source")
    (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    return folder, next(name for name in stored(folder) if "vision" in name and name.endswith("fc1.weight"))


def test_a_wrappers_other_tensors_and_its_processor_come_along(wrapper, tmp_path):
    folder, name = wrapper
    edit_tensors(folder, {name: lambda each: each.float() * 1.001})
    export(folder, tmp_path / "out", everywhere("int8"))
    written = stored(tmp_path / "out")
    rest = {name: each for name, each in stored(folder).items() if "language_model" not in name}
    assert name in rest
    assert all(same_bits(written[name], each) for name, each in rest.items())
    assert (tmp_path / "out" / "preprocessor_config.json").read_text() == '{"do_resize": false}'


def test_a_wrappers_tensor_that_is_written_wrong_discards_the_export(wrapper, tmp_path, monkeypatch):
    folder, wrong = wrapper
    right = tensors.Tensors.__iter__
    monkeypatch.setattr(
        tensors.Tensors,
        "__iter__",
        lambda self: ((name, each * 2 if name == wrong else each) for name, each in right(self)),
    )
    with pytest.raises(RuntimeError, match=f"differs from what was judged in {wrong}"):
        export(folder, tmp_path / "out", SideSettings())


def test_a_quantized_vision_tower_is_refused(wrapper, tmp_path):
    folder, name = wrapper
    edit_tensors(folder, {name: lambda each: each.to(torch.float8_e4m3fn)})
    assert f"{name} quantized" in refusal(folder, tmp_path / "out", everywhere("int8"))


def test_modelopts_nvfp4_experts_come_through_unchanged(source, tmp_path):
    model = source("gemma4_moe_wrapped")
    folder = write_gemma4_nvfp4(model, tmp_path / "source")
    before = stored(folder)
    odd = iter(scale for scale in torch.linspace(0.02, 0.03, 500) if 1 / (1 / scale) != scale)
    downs = [name for name in before if name.endswith("down_proj.input_scale")]
    edit_tensors(folder, {name: next(odd).clone() for name in downs})
    before, policy = stored(folder), SideSettings(weights=RoleFormats(gate_up="int8"), checkpoint=str(folder))
    result = export(model, tmp_path / "out", policy)
    after = stored(tmp_path / "out")
    modules = [name.removesuffix(".weight_scale_2") for name in before if name.endswith("_scale_2")]
    assert len(modules) == 2 * 3 * 3
    for module in modules:
        assert same_bits(after[f"{module}.weight_packed"], before[f"{module}.weight"])
        assert same_bits(after[f"{module}.weight_scale"], before[f"{module}.weight_scale"])
        for divisor, scale in (
            ("weight_global_scale", "weight_scale_2"),
            ("input_global_scale", "input_scale"),
        ):
            assert after[f"{module}.{divisor}"] == 1 / before[f"{module}.{scale}"]
    assert any("FlashInfer" in each for each in result["warnings"])
    assert_same_logits(folder, policy, tmp_path / "out")


def test_fp8_experts_with_static_inputs_keep_one_scale_each(source, tmp_path):
    folder = write_quantized(source("qwen3_moe"), tmp_path / "source", "modelopt_fp8")
    export(folder, tmp_path / "out", SideSettings())
    group = group_of(tmp_path / "out", "model.layers.0.mlp.experts.0.gate_proj")
    assert (group.weights.strategy, group.input_activations.strategy) == ("tensor", "tensor")
    assert_same_logits(folder, SideSettings(), tmp_path / "out")


def test_fp8_experts_with_static_inputs_and_scales_by_row_are_refused(source, tmp_path):
    folder = write_quantized(source("qwen3_moe"), tmp_path / "source", "ct_fp8_row")
    keys = json.loads((folder / "config.json").read_text())["quantization_config"]
    keys["config_groups"]["group_0"]["input_activations"] = {"type": "float", "strategy": "tensor"}
    edit_json(folder / "config.json", quantization_config=keys)
    names = [name.replace("weight_scale", "input_scale") for name in stored(folder) if "_scale" in name]
    edit_tensors(folder, {name: torch.tensor([0.1]) for name in names})
    assert re.search(
        "one scale for each.*activations=fp8_token$", refusal(folder, tmp_path / "out", SideSettings())
    )


BOTH = "policy.weights.expert_gate_up={0} policy.weights.expert_down={0}".format


@pytest.mark.parametrize(
    ("case", "sizes", "policy", "nearest"),
    [
        ("mixtral", {}, experts("row_fp8"), "policy.activations=fp8_token"),
        ("mixtral", {}, experts("tile_fp8"), "policy.activations=fp8_group"),
        ("mixtral", {}, experts("int8", "bf16"), "policy.weights.expert_down=int8"),
        (
            "mixtral",
            {},
            SideSettings(weights=RoleFormats(gate_up="fp8_int4")),
            "policy.weights.gate_up=int4 policy.weights.down=int4",
        ),
        ("mixtral", {}, SideSettings(layers={1: {"down": "int8"}}), "policy.layers.1.gate_up=int8"),
        ("mixtral", {}, SideSettings(weights=RoleFormats(router="int8")), "policy.weights.router=bf16"),
        ("gemma4_moe", {}, experts("int4"), BOTH("nvfp4")),  # in groups of 128 and of 32
        ("mixtral", {"hidden_size": 192}, experts("int8"), "policy.activations=int8_token"),
        # The experts would follow the dense MLP's new format.
        (
            "gemma4_moe",
            {"intermediate_size": 72},
            SideSettings(weights=RoleFormats(gate_up="int8", down="int8")),
            "policy.weights.down=bf16 policy.weights.expert_down=int8",
        ),
    ],
)
def test_experts_that_vllm_cannot_run_are_refused_with_a_policy_that_it_can(
    source, tmp_path, case, sizes, policy, nearest
):
    model = source(case, **sizes)
    assert refusal(model, tmp_path / "out", policy).endswith(f"adds: {nearest}")
    assert starts(model, tmp_path / "out", overridden(policy, nearest))


def test_cache_scales_by_head_are_refused_where_layers_differ_in_heads(source, tmp_path):
    folder = shutil.copytree(source("gemma4_moe"), tmp_path / "source")
    edit_tensors(folder, cache_scales(2, k=0.1, v=0.1) | cache_scales(1, k=[0.1, 0.2]))
    assert refusal(folder, tmp_path / "out", SideSettings(kv_cache="fp8")).endswith(
        "adds: policy.kv_cache=bf16"
    )
