"""Folders that vLLM 0.36 would refuse or misload, each beside a twin that it loads."""

import json
import shutil
from functools import cache

import pytest
from safetensors.torch import load_file
from support.planted import run_gate
from support.tiny import edit_json, open_path, write_variant
from support.tiny_integers import awq, gptq, write_integers
from support.tiny_quantized import LAYOUTS, cache_scales, edit_tensors, write_quantized

from gates.common.errors import InputError
from gates.engines.transformers.model import open_transformers
from gates.formats.mxfp4 import Mxfp4
from gates.settings.model import ModelSettings

LAYER = "model.layers.0"
DOWN, ROUTER, EXPERTS = f"{LAYER}.mlp.down_proj", f"{LAYER}.mlp.gate", f"{LAYER}.mlp.experts"
QKV = [f"{LAYER}.self_attn.{part}_proj" for part in "qkv"]
ROWS = LAYOUTS["ct_fp8_row"][1]["config_groups"]["group_0"]
BLOCKS = LAYOUTS["ct_fp8_block"][1]["config_groups"]["group_0"]
ROUNDED = ROWS | {"input_activations": {"type": "float", "strategy": "token", "dynamic": True}}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(
        lambda name="llama", **keys: write_variant(
            tmp_path_factory.mktemp(name), name, num_hidden_layers=1, **keys
        )
    )


def issues(folder):
    """Their names, on which both engines must agree."""
    models = open_path(folder), open_transformers(ModelSettings(path=str(folder)))
    ours, theirs = ([each["name"] for each in model.serving_issues] for model in models)
    assert ours == theirs
    return ours


def declare(folder, **changes):
    keys = json.loads((folder / "config.json").read_text())["quantization_config"] | changes
    edit_json(folder / "config.json", quantization_config={k: v for k, v in keys.items() if v is not ...})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "plain", "config", "loads"),
    [
        ("hf_fp8", [DOWN], {}, False),
        ("hf_fp8", [DOWN], {"modules_to_not_convert": [DOWN]}, True),
        ("hf_fp8", [DOWN], {"modules_to_not_convert": ["down_proj"]}, False),
        ("hf_fp8", [DOWN], {"modules_to_not_convert": [DOWN], "ignored_layers": ["lm_head"]}, False),
        ("hf_fp8", [DOWN], {"modules_to_not_convert": ["lm_head"], "ignored_layers": [DOWN]}, True),
        ("hf_fp8", [], {"ignored_layers": [DOWN]}, False),
        ("hf_fp8", QKV, {"ignored_layers": QKV}, True),
        ("hf_fp8", QKV, {"ignored_layers": [f"{LAYER}.self_attn.qkv_proj"]}, True),
        ("modelopt_fp8", [], {"exclude_modules": []}, False),  # the head
        ("modelopt_fp8", [DOWN], {"exclude_modules": ["lm_head"]}, False),
        ("modelopt_fp8", [DOWN], {"exclude_modules": ["lm_head", "down_proj"]}, True),
        ("modelopt_fp8", [DOWN], {"exclude_modules": ["lm_head"], "ignore": ["down_proj"]}, False),
        ("modelopt_fp8", QKV, {"exclude_modules": ["lm_head", "*.self_attn.[qkv]_proj"]}, True),
        ("modelopt_fp8", [], {"exclude_modules": ["lm_head", "*.mlp*"]}, False),
        ("modelopt_w4a16", [DOWN], {"ignore": ["lm_head", DOWN]}, True),
        ("modelopt_w4a16", [DOWN], {"ignore": ["lm_head"], "exclude_modules": [DOWN]}, False),
        ("ct_fp8_row", [DOWN], {"ignore": ["lm_head", DOWN]}, True),
        ("ct_fp8_row", [DOWN], {"ignored_layers": [DOWN]}, False),
        ("ct_fp8_row", [], {"ignore": ["lm_head", "re:.*qkv_proj"]}, False),
    ],
)
def test_the_exclusion_list_must_name_the_plain_modules(layout, plain, config, loads, source, tmp_path):
    folder = write_quantized(source(), tmp_path, layout, plain, **config)
    assert issues(folder) == ([] if loads else ["exclusions"])


@pytest.mark.parametrize(
    ("config", "loads"),
    [
        (awq(modules_to_not_convert=["lm_head"]), True),
        (awq(modules_to_not_convert=["down_proj"]), False),
        (gptq(modules_in_block_to_quantize=[["self_attn"], ["mlp"]]), True),
        (gptq(modules_in_block_to_quantize=[["self_attn"], ["mlp.down_proj"]]), False),
    ],
)
def test_the_lists_of_integer_makers_are_read(config, loads, source, tmp_path):
    write_integers(source(), tmp_path, config)
    assert issues(tmp_path) == ([] if loads else ["exclusions"])


@pytest.mark.parametrize("layout", ["hf_fp8", "ct_fp8_row"])
def test_plain_experts_and_a_router_that_vllm_quantizes_must_be_excluded(layout, source, tmp_path):
    folder = write_quantized(source("qwen3_moe", old_names=False), tmp_path, layout)
    key, experts = "ignored_layers", f"{EXPERTS}.0.up_proj"
    if layout == "ct_fp8_row":
        key, experts = "ignore", "re:.*experts"
    found = [
        issues(declare(folder, **{key: ["lm_head", *each]}))
        for each in ([ROUTER], [experts], [ROUTER, experts])
    ]
    assert found == [["exclusions"], ["exclusions"], []]


@pytest.mark.parametrize(("layout", "key"), [("hf_fp8", "ignored_layers"), ("ct_fp8_row", "ignore")])
def test_a_plain_part_of_a_quantized_fused_matrix_is_found(layout, key, source, tmp_path):
    folder = write_quantized(source(), tmp_path, layout, QKV[:1], **{key: ["lm_head", QKV[0]]})
    assert issues(folder) == ["fused_schemes"]


@pytest.mark.parametrize(
    ("groups", "loads"),
    [
        ([(ROWS, DOWN), (ROUNDED, "re:.*_proj$")], True),
        ([(ROUNDED, "re:.*_proj$"), (ROWS, DOWN)], False),
        ([(ROUNDED, "Linear"), (ROWS, DOWN)], True),
        ([(ROUNDED, "re:.*qkv_proj$"), (ROWS, "Linear")], False),
        # The tensors follow vLLM's choice, where the library's would be the exact name.
        ([(ROWS, "re:.*_proj$"), (BLOCKS, DOWN)], True),
    ],
)
def test_the_first_target_in_the_config_wins(groups, loads, source, tmp_path):
    groups = {f"group_{index}": group | {"targets": [name]} for index, (group, name) in enumerate(groups)}
    folder = write_quantized(source(), tmp_path, "ct_fp8_row", config_groups=groups)
    assert issues(folder) == ([] if loads else ["overlapping_targets"])


@pytest.mark.parametrize(
    ("rule", "found"), [("[qkv]_proj", ["overlapping_targets"]), ("(qkv|[qkv])_proj", [])]
)
def test_a_gptq_rule_must_match_the_fused_name(rule, found, source, tmp_path):
    write_integers(source(), tmp_path, gptq())
    write_integers(source(), wide := tmp_path / "wide", gptq(bits=8))
    tensors = load_file(wide / "model.safetensors")
    edit_tensors(tmp_path, {name: each for name, each in tensors.items() if name.startswith(tuple(QKV))})
    assert issues(declare(tmp_path, dynamic={rf"+:.*\.{rule}": {"bits": 8}})) == found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "changes", "found"),
    [
        (gptq(desc_act=True), {}, ["activation_order"]),
        (gptq(desc_act=True, group_size=-1), {}, []),
        (gptq(), {"dynamic": {"+:.*down_proj": {"desc_act": True}}}, ["activation_order"]),
        (gptq(sym=False, checkpoint_format="gptq_v2"), {}, ["asymmetric_gptq"]),
        (gptq(checkpoint_format="gptq_v2"), {}, []),
        (gptq(), {"desc_act": ...}, ["missing_key"]),
        ("hf_fp8", {"activation_scheme": ...}, ["missing_key"]),
        ("hf_fp8", {"activation_scheme": "static"}, ["unsupported_scheme"]),
        ("ct_fp8_row", {"sparsity_config": {"format": "dense", "targets": ["Linear"]}}, ["sparsity_config"]),
        ("ct_fp8_row", {"sparsity_config": {"format": "dense", "targets": []}}, []),
        ("ct_fp8_row", {"actorder": "group"}, ["activation_order"]),
        ("ct_fp8_row", {"actorder": "weight"}, []),
    ],
)
def test_settings_that_vllm_refuses_are_named(config, changes, found, source, tmp_path):
    (write_quantized if isinstance(config, str) else write_integers)(source(), tmp_path, config)
    if "actorder" in changes:
        changes = {"config_groups": {"a": ROWS | {"weights": ROWS["weights"] | changes}}}
    assert issues(declare(tmp_path, **changes)) == found


def test_dense_mxfp4_may_be_served_with_rounded_inputs(source, tmp_path):
    folder = shutil.copytree(source(), tmp_path / "copy")
    packed = Mxfp4.quantize(load_file(folder / "model.safetensors")[f"{DOWN}.weight"])
    tensors = {"weight": None, "weight_packed": packed.codes, "weight_scale": packed.exponents}
    edit_tensors(folder, {f"{DOWN}.{part}": each for part, each in tensors.items()})
    group = {"targets": [DOWN], "weights": {"type": "float", "num_bits": 4, "group_size": 32}}
    edit_json(
        folder / "config.json", quantization_config=LAYOUTS["ct_nvfp4"][1] | {"config_groups": {"a": group}}
    )
    assert issues(folder) == ["mxfp4_inputs"]


@pytest.mark.parametrize(
    ("parts", "found"), [(("w1", "w3", "w2"), ["expert_names"]), (("gate_proj", "up_proj", "down_proj"), [])]
)
def test_granites_single_experts_need_the_names_that_vllm_loads(parts, found, source, tmp_path):
    folder, block = shutil.copytree(source("granitemoe"), tmp_path / "copy"), f"{LAYER}.block_sparse_moe"
    names = [f"{block}.{each}_linear.weight" for each in ("input", "output")]
    gate_up, down = (load_file(folder / "model.safetensors")[name] for name in names)
    single = {
        f"{block}.experts.{expert}.{part}.weight": matrix.clone()
        for expert in range(len(down))
        for part, matrix in zip(parts, [*gate_up[expert].chunk(2), down[expert]], strict=True)
    }
    assert issues(edit_tensors(folder, dict.fromkeys(names) | single)) == found


def test_mixtrals_experts_need_their_published_names(source):
    assert [issues(source("mixtral", old_names=old)) for old in (True, False)] == [[], ["expert_names"]]


def test_a_hugging_face_config_declares_no_cache(source, tmp_path):
    scheme = {"type": "float", "num_bits": 8}
    for layout, fp8 in (("hf_fp8", False), ("ct_fp8_row", True)):
        folder = write_quantized(source(), tmp_path / layout, layout, kv_cache_scheme=scheme)
        assert open_path(edit_tensors(folder, cache_scales(1, k=0.1, v=0.1))).quant_config.fp8_cache == fp8


def test_only_rotations_at_run_time_are_refused(source, tmp_path):
    def rotated(*locations):
        apply = [{"targets": ["Linear"], "location": each} for each in locations]
        return declare(
            tmp_path, transform_config={"config_groups": {"R": {"type": "hadamard", "apply": apply}}}
        )

    write_quantized(source(), tmp_path, "ct_fp8_row")
    assert issues(rotated("weight_input", "weight_output")) == []
    for online in ("input", "output", "k_cache", "q_attn"):
        with pytest.raises(InputError, match=f"rotates at run time .location={online}"):
            open_path(rotated("weight_input", online))


@pytest.mark.slow
def test_a_misloaded_candidate_is_promoted_only_by_its_name(source, tmp_path):
    folder = write_quantized(source(), tmp_path, "hf_fp8", [DOWN])
    result = run_gate(folder)
    assert (result["verdict"], DOWN in result["summary"]) == ("reject", True)
    assert run_gate(folder, gate__allow=["exclusions"])["verdict"] == "promote"
