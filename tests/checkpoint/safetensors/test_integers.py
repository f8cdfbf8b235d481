"""Checkpoints in integers and MXFP4, and mixed ones."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file
from support.planted import run_gate
from support.tiny import edit_json, open_path, write_checkpoint
from support.tiny_integers import awq, gptq, quantize, write_compressed, write_integers
from support.tiny_quantized import INPUT_SCALES, LAYOUTS, edit_tensors, write_quantized

from gates.checkpoint.safetensors.makers.compressed_tensors import IntQuantized, PackQuantized
from gates.checkpoint.safetensors.quantization import parse_quantization
from gates.common.errors import InputError
from gates.engines.transformers.engine import TransformersEngine
from gates.engines.transformers.model import open_transformers
from gates.formats.integers import Int4, Int8
from gates.settings.model import ModelSettings
from gates.settings.side import SideSettings

CPU = torch.device("cpu")
UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_hidden_layers": 1}
BY_KL = {"gate__name": "quality", "gate__quality__min_top1_agreement": 0.0}
BY_KL |= {"gate__quality__min_top10_overlap": 0.0, "gate__quality__max_relative_l2": 10.0}
BY_KL |= {"gate__quality__max_abs_error": 100.0, "gate__quality__max_mean_kl": 0.5}


def group(bits, size=None, targets=("Linear",), inputs=None, **weights):
    weights = {"num_bits": bits, "strategy": "group" if size else "channel", "group_size": size} | weights
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


# Name -> (config_groups, the label of UP, its inputs)
COMPRESSED = {
    "w4a16": ({"W4A16": ["Linear"]}, "int4", "bf16"),
    "w4a16_asym": ({"W4A16_ASYM": ["Linear"]}, "int4_g128_zp", "bf16"),
    "w4_row": ({"a": group(4)}, "int4_row", "bf16"),
    "w4_g16": ({"a": group(4, 16, symmetric=False)}, "int4_g16_zp", "bf16"),
    "w8_row_asym": ({"a": group(8, symmetric=False)}, "int8_row_zp", "bf16"),
    "w8_g64": ({"a": group(8, 64)}, "int8_g64", "bf16"),
    "w8a8": ({"W8A8": ["Linear"]}, "int8", "int8_token"),
    "w8a8_static": ({"a": group(8, strategy="tensor", inputs={"strategy": "tensor"})}, "int8", "int8_static"),
    "mxfp4": ({"MXFP4A16": ["Linear"]}, "mxfp4", "bf16"),
    "mixed": (
        {
            "W4A16": ["re:.*(gate|up)_proj"],
            "W8A8": ["re:.*down_proj"],
            "FP8_DYNAMIC": ["re:.*self_attn.*proj"],
        },
        "int4",
        "bf16",
    ),
}
WORDS = {
    "gptq": (gptq(group_size=128), "int4"),
    "gptq_row": (gptq(bits=8, group_size=-1, desc_act=True), "int8"),
    "gptq_asym": (gptq(sym=False), "int4_g32_zp"),
    "gptq_asym_8": (gptq(bits=8, sym=False), "int8_g32_zp"),
    "gptq_v2": (gptq(sym=False, checkpoint_format="gptq_v2"), "int4_g32_zp"),
    "gptq_v2_8": (gptq(bits=8, group_size=64, checkpoint_format="gptq_v2"), "int8_g64"),
    "gptq_desc_act": (gptq(desc_act=True, sym=False), "int4_g32_zp_reordered"),
    "gptq_short_group": (gptq(group_size=80), "int4_g80"),
    "gptq_huge_group": (gptq(group_size=10**15), "int4_row"),
    "awq": (awq(group_size=128), "int4_g128_zp"),
    "awq_row": (awq(group_size=-1, version="GEMM"), "int4_row_zp"),
}
DEQUANTIZED = ("int4_g16_zp", "int4_g32_zp_reordered", "int4_g80")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), **SIZES)


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """Of a family that only transformers runs."""
    return write_checkpoint(tmp_path_factory.mktemp("granite"), "granite", **SIZES)


def open_foreign(folder):
    return open_transformers(ModelSettings(path=str(folder), engine="transformers"))


def modules_of(model):
    return TransformersEngine(model, SideSettings(activations="bf16"), CPU).decoder.module


def stored_parts(folder, module):
    tensors = load_file(folder / "model.safetensors")
    return {name.rpartition(".")[2]: t for name, t in tensors.items() if name.startswith(f"{module}.")}


def assert_read_as(folder, weights, label, native):
    model = open_path(folder) if native else open_foreign(folder)
    loaded = None if native else modules_of(model)
    for module, expected in weights.items():
        found = model.matrix(module, CPU).dequantize() if native else loaded.get_submodule(module).weight
        assert torch.equal(found, expected.bfloat16().float() if label in DEQUANTIZED else expected), module
        if native:
            assert model.matrix(module, CPU).label == model.quant_config.matrices[module].format
    assert model.quant_config.matrices[UP].format == label
    assert ("run dequantized" if label in DEQUANTIZED else "stored codes and scales") in model.notes[0]
    assert label in model.notes[0]
    return model


@pytest.mark.slow
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_tensors_is_read_as_its_library_reads_it(name, native, original, foreign, tmp_path):
    groups, label, inputs = COMPRESSED[name]
    weights = write_compressed(original if native else foreign, tmp_path, groups)
    assert len(weights) == 7
    model = assert_read_as(tmp_path, weights, label, native)
    assert model.quant_config.matrices[UP].inputs.name == inputs
    assert [each["name"] for each in model.serving_issues] == ["mxfp4_inputs"] * (label == "mxfp4")
    if native and label not in DEQUANTIZED:
        config = json.loads((tmp_path / "config.json").read_text())
        for module in weights:
            layout, stored = (
                parse_quantization(config, name).schemes(module)[0].layout,
                stored_parts(tmp_path, module),
            )
            written = layout.write(model.matrix(module, CPU))
            assert written.keys() == {part for part in stored if part.startswith("weight")}
            assert all(
                torch.equal(tensor.double(), stored[part].double()) for part, tensor in written.items()
            )


@pytest.mark.slow
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("name", WORDS)
def test_gptq_and_awq_follow_their_formulas(name, native, original, foreign, tmp_path):
    config, label = WORDS[name]
    weights = write_integers(original if native else foreign, tmp_path, config)
    serving_issues = assert_read_as(tmp_path, weights, label, native).serving_issues
    # Each asymmetric file has zero points of 0, which v1 alone stores ambiguously.
    ambiguous = name in ("gptq_asym", "gptq_asym_8", "gptq_desc_act")
    refused = ["activation_order"] * (name == "gptq_desc_act") + ["asymmetric_gptq"] * (
        config.get("sym") is False
    )
    assert [each["name"] for each in serving_issues] == refused + ["zero_points"] * ambiguous


def test_gpt2s_matrices_are_turned_back(tmp_path):
    source = write_checkpoint(tmp_path / "a", "gpt2", **SIZES)
    weights = write_integers(source, tmp_path / "b", gptq(), transposed=True)
    loaded = modules_of(open_foreign(tmp_path / "b"))
    assert len(weights) == 4
    assert all(torch.equal(loaded.get_submodule(module).weight, each) for module, each in weights.items())


def test_columns_that_compressed_tensors_reordered_keep_their_groups(original, tmp_path):
    weights = write_compressed(original, tmp_path, {"W4A16": ["Linear"]})
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    for each in config["config_groups"].values():
        each["weights"]["actorder"] = "group"
    edit_json(tmp_path / "config.json", quantization_config=config)
    orders = {f"{m}.weight_g_idx": torch.arange(w.shape[1]).flip(0).int() // 128 for m, w in weights.items()}
    scales = (
        stored_parts(edit_tensors(tmp_path, orders), DOWN)["weight_scale"].float().repeat_interleave(128, 1)
    )
    weight = open_path(tmp_path).matrix(DOWN, CPU)
    assert weight.label == "int4_reordered"
    assert torch.equal(weight.values, (weights[DOWN] / scales * scales.flip(1)).bfloat16())


@pytest.mark.parametrize(
    "layout", [PackQuantized(4, 32, symmetric=False), IntQuantized(4, 32, symmetric=False)]
)
def test_sizes_that_fill_no_word_are_written_and_read(layout):
    codes = torch.randint(16, (13, 75), generator=torch.Generator().manual_seed(0))
    weight = Int4.of(codes, codes[:, :3] / 7, 32, codes[:, 3:6])
    written = layout.write(weight)
    assert all(written[part].shape in each.shapes for part, each in layout.tensors((13, 75)).items())
    assert torch.equal(layout.read(written, (13, 75)).dequantize(), weight.dequantize())
    for other in (Int4.of(codes, codes[:, :3] / 7, 32), Int8.of(codes, codes[:, :3] / 7, 32, codes[:, 3:6])):
        with pytest.raises(ValueError, match="cannot hold"):
            layout.write(other)


@pytest.mark.parametrize("native", [True, False])
def test_old_gptq_files_have_no_order_and_biases_of_zero(native, original, foreign, tmp_path):
    weights = write_integers(original if native else foreign, tmp_path, gptq())
    edit_tensors(tmp_path, {f"{module}.g_idx": None for module in weights} | {f"{UP}.bias": torch.zeros(384)})
    assert_read_as(tmp_path, weights, "int4_g32", native)
    edit_tensors(tmp_path, {f"{UP}.bias": torch.ones(384)})
    with pytest.raises(InputError, match=f"holds the tensor {UP}.bias"):
        assert_read_as(tmp_path, weights, "int4_g32", native)


def test_a_symmetric_scale_may_be_negative(original, tmp_path):
    weights = write_integers(original, tmp_path, gptq())
    edit_tensors(tmp_path, {f"{UP}.scales": torch.neg})
    assert torch.equal(open_path(tmp_path).matrix(UP, CPU).dequantize(), -weights[UP])


@pytest.mark.slow
@pytest.mark.parametrize(("module", "verdict"), [(DOWN, "promote"), (UP, "reject")])
def test_unequal_schemes_in_a_fused_matrix_reject_unless_allowed(module, verdict, original, tmp_path):
    write_integers(original, tmp_path, gptq(dynamic={f"+:{module}": {"bits": 8}}))
    parts, _ = quantize(stored_parts(original, module)["weight"], gptq(bits=8))
    edit_tensors(tmp_path, {f"{module}.{part}": tensor for part, tensor in parts.items()})
    result = run_gate(original, policy__checkpoint=str(tmp_path), **BY_KL)
    assert result["verdict"] == verdict, result["summary"]
    if verdict == "reject":
        (difference,) = result["gates"]["artifact"]["differences"]
        assert f"{UP} is int8_g32" in difference["summary"]
        allowed = run_gate(original, policy__checkpoint=str(tmp_path), gate__allow=["fused_schemes"], **BY_KL)
        assert allowed["verdict"] == "promote"


def test_the_experts_of_a_layer_share_a_scheme(tmp_path):
    sizes = SIZES | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64}
    source, odd = (
        write_checkpoint(tmp_path / "a", "qwen3_moe", **sizes),
        "model.layers.0.mlp.experts.1.down_proj",
    )
    weights = write_integers(source, folder := tmp_path / "b", gptq())
    healthy = open_foreign(folder)
    assert not healthy.serving_issues
    assert torch.equal(modules_of(healthy).model.layers[0].mlp.experts.down_proj[1], weights[odd])
    edit_json(folder / "config.json", quantization_config=gptq(dynamic={odd: {"sym": False}}))
    assert [each["name"] for each in open_foreign(folder).serving_issues] == [
        "asymmetric_gptq",
        "fused_schemes",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["w8a8", "mixed"])
def test_both_engines_judge_a_checkpoint_alike(name, original, tmp_path):
    write_compressed(original, tmp_path, COMPRESSED[name][0])
    results = [
        run_gate(original, policy__checkpoint=str(tmp_path), model__engine=engine, **BY_KL)
        for engine in ("gates", "transformers")
    ]
    ours, theirs = (result["gates"]["quality"]["mean_kl"] for result in results)
    assert 0 < ours == pytest.approx(theirs, rel=0.3)


def test_modelopt_may_choose_an_algorithm_for_each_module(original, tmp_path):
    layers = {f"model.layers.0.self_attn.{part}_proj": {"quant_algo": "FP8"} for part in ("qkv", "o")}
    layers[DOWN] = {"quant_algo": "NVFP4", "group_size": 16}
    keys = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    write_quantized(original, tmp_path, "modelopt_fp8", skip=[UP, UP.replace("up", "gate"), DOWN], **keys)
    parts = (
        LAYOUTS["modelopt_nvfp4"][0](stored_parts(original, DOWN)["weight"]) | INPUT_SCALES["modelopt_nvfp4"]
    )
    checkpoint = open_path(edit_tensors(tmp_path, {f"{DOWN}.{part}": each for part, each in parts.items()}))
    found = [checkpoint.quant_config.matrices[m] for m in ("model.layers.0.self_attn.k_proj", UP, DOWN)]
    assert [each.format for each in found] == ["row_fp8", "bf16", "nvfp4"]
    assert [each.inputs.name for each in found] == ["fp8_static", "bf16", "nvfp4"]
    assert torch.equal(checkpoint.matrix(DOWN, CPU).codes, parts["weight"])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (gptq(bits=3), "bits=3"),
        (gptq(bits=8), "qweight .* shape"),
        (gptq(group_size=0), "group_size=0"),
        (gptq(group_size=1e30), "group_size=1e"),
        (gptq(group_size=10**30), "qzeros .* shape"),
        (gptq(checkpoint_format="marlin"), "checkpoint_format=marlin"),
        (gptq(checkpoint_format="gptq_v2"), "qzeros .* contradict sym=true"),
        (gptq(dynamic={"-:.*up_proj": {}}), f"lacks the tensor {UP}.weight"),
        (awq(), "qweight .* shape"),
        (awq(bits=8), "bits=8"),
        (awq(version="gemv"), "version=gemv"),
        (awq(zero_point=False), "zero_point"),
    ],
)
def test_an_unknown_or_wrong_declaration_is_refused_by_name(config, message, original, tmp_path):
    write_integers(original, tmp_path, gptq())
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(InputError, match=message):
        open_path(tmp_path).matrix(UP, CPU)


def all_are(value):
    return lambda tensor: torch.full_like(tensor, value)


@pytest.mark.slow
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("gptq", "scales", all_are(math.nan), "NaN"),
        ("gptq", "g_idx", lambda order: order.flip(0), "does not declare"),
        ("gptq", "qweight", torch.empty(0, 10**15, dtype=torch.int32), "shape|holds no codes"),
        ("gptq_desc_act", "g_idx", all_are(2**31 - 1), "each group"),
        ("gptq_desc_act", "g_idx", None, "lacks the tensor"),
        ("awq", "scales", torch.neg, "negative"),
        ("w4a16", "weight_scale", all_are(1e38), "makes weights infinite"),
        ("w4a16", "weight_shape", all_are(10**15), "of a matrix that is"),
        ("w4a16", "weight_zero_point", torch.ones(48, 2, dtype=torch.int32), "holds the tensor"),
        ("w4a16_asym", "weight_zero_point", None, "lacks the tensor"),
        ("mxfp4", "weight_scale", all_are(255), "makes weights infinite"),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(
    name, part, change, message, native, original, foreign, tmp_path
):
    write = write_integers if name in WORDS else write_compressed
    write(original if native else foreign, tmp_path, (WORDS | COMPRESSED)[name][0])
    edit_tensors(tmp_path, {f"{UP}.{part}": change})
    with pytest.raises(InputError, match=message) as refusal:
        open_path(tmp_path).matrix(UP, CPU) if native else modules_of(open_foreign(tmp_path))
    assert UP in str(refusal.value)
