"""The names under which files hold experts, fused matrices and a wrapper's decoder, in each layout."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from support.tiny import VARIANTS, edit_json, open_path, write_variant
from support.tiny_integers import awq, gptq, quantize
from support.tiny_quantized import INPUT_SCALES, LAYOUTS, edit_tensors, write_quantized

from gates.checkpoint import require_same_model
from gates.checkpoint.architecture import describe, matrix_shapes, vector_sizes
from gates.checkpoint.quant_config import Refusal
from gates.common.errors import InputError
from gates.formats.mxfp4 import Mxfp4

CPU = torch.device("cpu")
EXPERTS = 6
ONE_LAYER = {"num_hidden_layers": 1}
PARTS = ("gate", "up", "down")


def _mxfp4(weight):
    packed = Mxfp4.quantize(weight)
    return {"weight_packed": packed.codes, "weight_scale": packed.exponents}


def _integers(config):
    return lambda weight: quantize(weight, config)[0], config


_MX = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 4, "group_size": 32}}
_NAMES = (
    "hf_fp8",
    "hf_fp8_32x16",
    "ct_fp8_tensor",
    "ct_fp8_row",
    "ct_nvfp4",
    "modelopt_fp8",
    "modelopt_nvfp4",
)
MAKERS = {name: LAYOUTS[name] for name in _NAMES} | {
    "mxfp4": (_mxfp4, LAYOUTS["ct_nvfp4"][1] | {"config_groups": {"group_0": _MX}}),
    "gptq": _integers(gptq(sym=False, checkpoint_format="gptq_v2")),
    "gptq_reordered": _integers(gptq(desc_act=True)),
    "awq": _integers(awq()),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """No test may change these."""
    return cache(lambda name, **keys: write_variant(tmp_path_factory.mktemp(name), name, **keys))


@pytest.fixture
def copy_of(source, tmp_path):
    return lambda name, to="copy", **keys: shutil.copytree(source(name, **keys), tmp_path / to)


def declare(folder, maker, **changes):
    config = MAKERS[maker][1] | {"ignore": ["lm_head", "re:.*self_attn"]} | changes
    edit_json(folder / "config.json", quantization_config=config)
    return folder


def stack_experts(folder, maker, spell=lambda stack, part: f"{stack}.{part}", order=range(EXPERTS)):
    """Quantizes the experts of a stacked file, each alone. Returns each stack's tensors by expert."""
    found = {}
    for name, stack in load_file(folder / "model.safetensors").items():
        if stack.ndim == 3:
            found[name] = [MAKERS[maker][0](stack[expert]) | INPUT_SCALES.get(maker, {}) for expert in order]
    changes = dict.fromkeys(found)
    for name, experts in found.items():
        for part in experts[0]:
            changes[spell(name.removesuffix(".weight"), part)] = torch.stack([each[part] for each in experts])
    declare(edit_tensors(folder, changes), maker)
    return found


def expert(model, number, part):
    return model.matrix(f"model.layers.0.mlp.experts.{number}.{part}_proj", CPU)


def assert_near(weight, original):
    """Four bits leave about 0.1, and another matrix 1.4."""
    assert 0 < (weight.dequantize() - original.dequantize()).norm() < 0.2 * original.dequantize().norm()


@pytest.mark.parametrize(
    "variant", ["qwen3_moe", "mixtral", "granitemoe", "gemma3_wrapped", "mistral3_wrapped"]
)
def test_both_namings_of_transformers_hold_the_same_model(variant, source):
    old, new = (open_path(source(variant, old_names=each)) for each in (True, False))
    assert old.names.row_ranges(old.spec) != new.names.row_ranges(new.spec)
    assert all(
        torch.equal(old.matrix(m, CPU).values, new.matrix(m, CPU).values) for m in matrix_shapes(old.spec)
    )
    assert all(torch.equal(old.vector(v, CPU), new.vector(v, CPU)) for v in vector_sizes(old.spec))
    assert old.rest_fingerprint() == new.rest_fingerprint()


@pytest.mark.parametrize("maker", MAKERS)
def test_stacked_experts_read_as_the_same_codes_stored_singly(maker, source, copy_of):
    """A single expert's gate and up are one matrix here, so that both files hold the same tensors."""
    original = open_path(source("granitemoe", **ONE_LAYER))
    stacks = stack_experts(stacked := copy_of("granitemoe", **ONE_LAYER), maker)
    changes = dict.fromkeys(stacks)
    for name, experts in stacks.items():
        block, leaf = name.rsplit(".", 2)[0], "gate_up_proj" if "input" in name else "w2"
        for number, tensors in enumerate(experts):
            changes |= {
                f"{block}.experts.{number}.{leaf}.{part}": each.clone() for part, each in tensors.items()
            }
    single = declare(edit_tensors(copy_of("granitemoe", "single", **ONE_LAYER), changes), maker)
    stacked, single = open_path(stacked), open_path(single)
    assert stacked.quant_config == single.quant_config
    assert "expert_names" in [each["name"] for each in stacked.serving_issues]
    for number, part in [(0, "gate"), (4, "up"), (5, "down")]:
        weight = expert(stacked, number, part)
        assert_near(weight, expert(original, number, part))
        assert torch.equal(weight.dequantize(), expert(single, number, part).dequantize())
        assert (
            weight.label
            == stacked.quant_config.matrices[f"model.layers.0.mlp.experts.{number}.{part}_proj"].format
        )


@pytest.mark.parametrize(
    ("maker", "spell"),
    [
        ("hf_fp8", lambda stack, part: stack + part.removeprefix("weight")),
        ("modelopt_nvfp4", lambda stack, part: stack if part == "weight" else f"{stack}_{part}"),
    ],
)
def test_a_stack_that_is_a_parameter_has_its_scales_beside_it(maker, spell, source, copy_of):
    folder = copy_of("qwen3_moe", old_names=False, **ONE_LAYER)
    stack_experts(folder, maker, spell)
    original, model = open_path(source("qwen3_moe", old_names=False, **ONE_LAYER)), open_path(folder)
    for part in PARTS:
        assert_near(expert(model, 3, part), expert(original, 3, part))
    inputs = model.quant_config.matrices["model.layers.0.mlp.experts.3.up_proj"].inputs
    assert inputs.name == {"hf_fp8": "fp8_group", "modelopt_nvfp4": "nvfp4"}[maker]


@pytest.mark.parametrize(
    ("count", "message"), [(5, "lacks the tensor .*experts.5"), (7, "holds .*experts.6")]
)
def test_a_stack_of_another_size_is_refused(count, message, copy_of):
    stack_experts(folder := copy_of("granitemoe", **ONE_LAYER), "ct_fp8_row", order=[0] * count)
    with pytest.raises(InputError, match=message):
        open_path(folder)


def test_a_stack_beside_a_single_expert_is_refused(copy_of):
    twice = {"model.layers.0.mlp.experts.2.down_proj.weight": torch.zeros(192, 96)}
    with pytest.raises(InputError, match=r"tensor model.layers.0.mlp.experts"):
        open_path(edit_tensors(copy_of("qwen3_moe", old_names=False, **ONE_LAYER), twice))


def test_a_plain_stack_that_the_config_calls_quantized_is_a_serving_issue(source, tmp_path):
    folder = write_quantized(source("granitemoe", **ONE_LAYER), tmp_path, "ct_fp8_row")
    assert [each["name"] for each in open_path(folder).serving_issues] == ["exclusions"]
    assert (
        open_path(declare(folder, "ct_fp8_row", ignore=["re:.*block_sparse_moe.experts"])).serving_issues
        == ()
    )


@pytest.mark.parametrize(("layout", "divides"), [("modelopt_nvfp4", False), ("ct_nvfp4", True)])
def test_an_experts_gate_and_up_take_the_larger_input_scale(layout, divides, source, tmp_path):
    group = LAYOUTS["ct_nvfp4"][1]["config_groups"]["group_0"]
    inputs = {"input_activations": group["weights"] | {"dynamic": "local"}}
    keys = {"config_groups": {"group_0": group | inputs}} if divides else {}
    folder = write_quantized(source("qwen3_moe", **ONE_LAYER), tmp_path, layout, **keys)
    modules = [f"model.layers.0.mlp.experts.{number}.{part}_proj" for number in (0, 1) for part in PARTS[:2]]
    scales = torch.tensor([0.25, 0.5, 0.125, 0.0625]) ** (-1 if divides else 1)
    name = "input_global_scale" if divides else "input_scale"
    edit_tensors(folder, {f"{m}.{name}": scale.clone() for m, scale in zip(modules, scales, strict=True)})
    declared = open_path(folder).quant_config.matrices
    assert [declared[module].inputs.scale for module in modules] == [0.5, 0.5, 0.125, 0.125]


def test_experts_that_a_server_scales_by_its_batch_are_refused(copy_of):
    stack_experts(folder := copy_of("granitemoe", **ONE_LAYER), "ct_fp8_tensor")
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    inputs = open_path(folder).quant_config.matrices["model.layers.0.mlp.experts.0.down_proj"].inputs
    assert isinstance(inputs, Refusal)
    assert "whole batch" in inputs.message


@pytest.mark.parametrize(("inner", "label"), [(256, "tile_fp8"), (224, "block_fp8")])
def test_fused_parts_keep_their_tiles_scales(inner, label, source, tmp_path):
    original = source("phi3", intermediate_size=inner, **ONE_LAYER)
    model = open_path(folder := write_quantized(original, tmp_path, "hf_fp8"))
    stored = load_file(folder / "model.safetensors")
    codes, scales = (
        stored[f"model.layers.0.mlp.gate_up_proj.{part}"] for part in ("weight", "weight_scale_inv")
    )
    exact = codes.float() * torch.kron(scales, torch.ones(128, 128))[: 2 * inner, :192]
    parts = [model.matrix(f"model.layers.0.mlp.{part}_proj", CPU) for part in PARTS[:2]]
    assert [part.label for part in parts] == [label, label]
    assert torch.equal(torch.cat([part.dequantize() for part in parts]), exact)


def test_a_wrapper_says_what_was_not_judged_and_hashes_it(source, copy_of):
    folder = copy_of("gemma3_wrapped", old_names=True)
    (folder / "generation_config.json").unlink()
    model, text = open_path(folder), open_path(source("gemma3"))
    require_same_model(model, text)
    assert model.end_tokens == {2}
    assert "not judged" in model.notes[0]
    assert (text.notes, text.rest_fingerprint()) == ((), None)
    before = model.rest_fingerprint()
    edit_tensors(folder, {"vision_tower.post_layernorm.bias": torch.zeros_like})
    assert open_path(folder).rest_fingerprint() not in (before, None)
    with pytest.raises(InputError, match=r"holds the tensor language_model.model.extra"):
        open_path(edit_tensors(folder, {"language_model.model.extra": torch.ones(1)}))


def test_a_towers_norm_may_be_rounded_as_llm_compressor_rounds_it(copy_of):
    folder, norm = copy_of("gemma3_wrapped", old_names=True), "multi_modal_projector.mm_soft_emb_norm.weight"
    original = load_file(folder / "model.safetensors")[norm].clone()
    rounded = (original + 1) - 1
    assert not torch.equal(rounded, original)
    before, *after = (
        open_path(edit_tensors(folder, {norm: each})).rest_fingerprint()
        for each in (original, rounded, original * 1.02)
    )
    assert [each == before for each in after] == [True, False]


@pytest.mark.parametrize("prefix", ["language_model.model", "model.language_model"])
def test_a_wrappers_ignore_list_holds_under_either_prefix(prefix, source, tmp_path):
    original, module = source("mistral3_wrapped", old_names=True), "layers.1.mlp.down_proj"
    ignore = ["lm_head", f"{prefix}.{module}"]
    skipped = write_quantized(
        original, tmp_path / "a", "ct_fp8_row", [f"language_model.model.{module}"], ignore=ignore
    )
    assert open_path(skipped).matrix(f"model.{module}", CPU).label == "bf16"
    with pytest.raises(InputError, match=f"{module}.weight .* is stored as F8_E4M3"):
        open_path(write_quantized(original, tmp_path / "b", "ct_fp8_row", ignore=ignore))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "change", "message"),
    [
        ("gemma4_moe_wrapped", {"hidden_size_per_layer_input": 8}, "hidden_size_per_layer_input=8"),
        ("gemma4_moe_wrapped", {"hidden_size_per_layer_input": ...}, "hidden_size_per_layer_input=256"),
        ("gemma4_moe_wrapped", {"num_kv_shared_layers": 1}, "num_kv_shared_layers=1"),
        ("gemma4_moe_wrapped", {"use_double_wide_mlp": True}, "use_double_wide_mlp=True"),
        ("gemma4_moe_wrapped", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention=all"),
        (
            "gemma4_moe_wrapped",
            {"per_layer_config": {"2": {"sliding_window": 4}}},
            "sliding_window in per_layer",
        ),
        ("gemma4_moe_wrapped", {"top_k_experts": 7}, "takes 7 of 6 experts"),
        ("gemma3_wrapped", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50"),
        ("gemma3_wrapped", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30"),
        ("gemma3_wrapped", {"hidden_activation": "gelu"}, "hidden_activation=gelu"),
        ("gemma3_wrapped", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type=dynamic"),
        ("mistral3_wrapped", {"model_type": "ministral3"}, "model_type=ministral3"),
        ("mistral3_wrapped", {"rope_scaling": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta=0.1"),
    ],
)
def test_a_variant_that_the_decoder_lacks_is_refused_by_name(variant, change, message, source, tmp_path):
    keys = json.loads((source(variant, old_names=True) / "config.json").read_text())
    keys["text_config"] = {
        key: each for key, each in (keys["text_config"] | change).items() if each is not ...
    }
    (tmp_path / "config.json").write_text(json.dumps(keys))
    with pytest.raises(InputError, match=message):
        open_path(tmp_path)


_FACTORS = {key: VARIANTS["phi3_longrope"]["rope_parameters"][key] for key in ("short_factor", "long_factor")}


@pytest.mark.parametrize(
    ("variant", "dropped", "published"),
    [
        (
            "gemma3",
            ("rope_parameters", "layer_types"),
            {"rope_theta": 2000.0, "rope_local_base_freq": 100.0, "sliding_window_pattern": 3}
            | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        ),
        (
            "gemma4_moe",
            ("per_layer_config",),
            {"global_head_dim": 64, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"},
        ),
        (
            "phi3_longrope",
            ("rope_parameters",),
            {"rope_theta": 500.0, "partial_rotary_factor": 0.75}
            | {
                "rope_scaling": _FACTORS
                | {"type": "su", "factor": 4.0, "original_max_position_embeddings": 32}
            },
        ),
    ],
)
def test_the_keys_of_published_configs_describe_the_same_model(variant, dropped, published, source):
    keys = json.loads((source(variant) / "config.json").read_text())
    respelled = {key: each for key, each in keys.items() if key not in dropped} | published
    assert describe(respelled, "published") == describe(keys, "saved")
