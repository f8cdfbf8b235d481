import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.tiny import edit_json, load_reference, open_path
from support.tiny_quantized import LAYOUTS, edit_tensors, write_quantized

from gates.checkpoint import require_same_model
from gates.common.errors import InputError

CPU = torch.device("cpu")
UP = "model.layers.1.mlp.up_proj"
MODULES = (UP, "model.layers.0.self_attn.k_proj", "model.layers.2.mlp.down_proj")
LABELS = {
    "hf_fp8": "tile_fp8",
    "hf_fp8_1x128": "block_fp8",
    "hf_fp8_32x16": "fp8_32x16",
    "hf_fp8_48x80": "fp8_48x80",
    "ct_fp8_tensor": "row_fp8",
    "ct_fp8_row": "row_fp8",
    "ct_fp8_block": "tile_fp8",
    "ct_nvfp4": "nvfp4",
    "modelopt_fp8": "row_fp8",
    "modelopt_nvfp4": "nvfp4",
    "modelopt_w4a16": "nvfp4",
}


def stored_parts(folder, module):
    tensors = load_file(folder / "model.safetensors")
    return {
        name.removeprefix(f"{module}."): t for name, t in tensors.items() if name.startswith(f"{module}.")
    }


def group(targets=("Linear",), **weights):
    return {"targets": list(targets), "weights": {"type": "float", "num_bits": 8} | weights}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_codes_are_kept_and_the_notes_say_how_they_run(layout, original, tmp_path, device):
    checkpoint, plain = open_path(write_quantized(original, tmp_path, layout)), open_path(original)
    require_same_model(plain, checkpoint)
    weight, stored, label = checkpoint.matrix(UP, device), stored_parts(tmp_path, UP), LABELS[layout]
    assert (weight.label, weight.shape) == (label, (224, 192))
    exact = plain.matrix(UP, device).dequantize()
    assert 0.01 < (weight.dequantize() - exact).norm() / exact.norm() < (0.11 if label == "nvfp4" else 0.03)
    assert checkpoint.matrix("lm_head", device).label == "bf16"
    assert checkpoint.stored_bits[UP] == pytest.approx(8 * weight.nbytes / exact.numel(), rel=0.03)
    if label.startswith("fp8_"):
        assert f"run dequantized to bf16 (21 in {label})" in checkpoint.notes[0]
    else:
        codes = stored.get("weight", stored.get("weight_packed"))
        assert torch.equal(weight.codes.view(torch.uint8).cpu(), codes.view(torch.uint8))
        assert f"stored codes and scales (21 in {label})" in checkpoint.notes[0]
    weights_only = layout.startswith("ct_") or layout == "modelopt_w4a16"
    assert (checkpoint.quant_config.matrices[UP].inputs.name == "bf16") == weights_only


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name.startswith("hf_")])
def test_hugging_face_fp8_equals_transformers(layout, original, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    checkpoint = open_path(write_quantized(original, tmp_path, layout))
    tile = LAYOUTS[layout][1]["weight_block_size"]
    for module in MODULES:
        stored, weight = stored_parts(tmp_path, module), checkpoint.matrix(module, CPU)
        rows, columns = weight.shape
        # On the CPU, transformers takes whole tiles only.
        whole = torch.nn.functional.pad(stored["weight"].float(), (0, -columns % tile[1], 0, -rows % tile[0]))
        dtype = torch.bfloat16 if weight.label.startswith("fp8_") else torch.float32
        # Versions of transformers differ in the weight's key.
        parts = {"weight": [whole], "weight$": [whole], "weight_scale_inv": [stored["weight_scale_inv"]]}
        expected = Fp8Dequantize(None).convert(parts, full_layer_name="weight")["weight"].to(dtype)
        assert torch.equal(weight.dequantize(), expected[:rows, :columns].float())


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16"])
def test_what_compressed_tensors_writes_is_read_as_it_reads_it(scheme, original, copy):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    model = load_reference(original).bfloat16()
    config = quantization.QuantizationConfig(
        config_groups={scheme: ["Linear"]}, ignore=["lm_head", "re:.*o_proj"]
    )
    quantization.apply_quantization_config(model, config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            size = 1000 if "global" in name else 40 if "FP4" in scheme else 0.001
            parameter.data.copy_(size * (1 + torch.rand(parameter.shape, generator=generator)))
    arguments = model.get_submodule(UP).quantization_scheme.weights
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(model.state_dict(), copy / "model.safetensors")
    compressor.update_config(copy)

    checkpoint = open_path(copy)
    assert checkpoint.matrix("model.layers.0.self_attn.o_proj", CPU).label == "bf16"
    inputs = {"FP8": "fp8_static", "FP8_DYNAMIC": "fp8_token", "FP8_BLOCK": "fp8_group", "NVFP4": "nvfp4"}
    assert checkpoint.quant_config.matrices[UP].inputs.name == inputs.get(scheme, "bf16")
    for module in MODULES:
        stored, weight = stored_parts(copy, module), checkpoint.matrix(module, CPU)
        packed, divisor = stored.get("weight_packed"), stored.get("weight_global_scale")
        codes = stored["weight"] if packed is None else unpack_fp4_from_uint8(packed, *weight.shape)
        expected = dequantize(codes, stored["weight_scale"].float(), args=arguments, global_scale=divisor)
        # We multiply by the divisor's reciprocal, which rounds once more.
        torch.testing.assert_close(weight.dequantize(), expected, rtol=0 if packed is None else 3e-7, atol=0)


def test_modelopt_nvfp4_follows_its_formula(original, tmp_path):
    def e2m1(code):
        exponent, mantissa = code >> 1 & 3, code & 1
        return (-1) ** (code >> 3) * (2 ** (exponent - 1) * (1 + mantissa / 2) if exponent else mantissa / 2)

    checkpoint = open_path(write_quantized(original, tmp_path, "modelopt_nvfp4"))
    stored = stored_parts(tmp_path, UP)
    rows = stored["weight"].tolist()
    values = torch.tensor([[e2m1(code) for byte in row for code in (byte % 16, byte // 16)] for row in rows])
    scales = stored["weight_scale"].float() * stored["weight_scale_2"]
    expected = (values.view(224, -1, 16) * scales[..., None]).flatten(1)
    assert torch.equal(checkpoint.matrix(UP, CPU).dequantize(), expected)


@pytest.mark.parametrize("layout", ["hf_fp8", "modelopt_nvfp4", "ct_nvfp4"])
def test_one_part_of_a_role_may_be_left_alone(layout, original, tmp_path):
    checkpoint = open_path(write_quantized(original, tmp_path, layout, skip=[UP], ignore=["lm_head", UP]))
    assert checkpoint.matrix(UP, CPU).label == "bf16"
    assert checkpoint.matrix(UP.replace("up_", "gate_"), CPU).label == LABELS[layout]


def test_a_modules_own_group_wins_over_its_class(original, tmp_path):
    groups = {
        "a": group(strategy="channel"),
        "b": group([r"re:.*\.1\.mlp\.up_proj"], num_bits=4, group_size=16),
    }
    write_quantized(original, tmp_path, "ct_fp8_row", skip=[UP], config_groups=groups)
    parts = LAYOUTS["ct_nvfp4"][0](stored_parts(original, UP)["weight"])
    edit_tensors(tmp_path, {f"{UP}.weight": None} | {f"{UP}.{part}": t for part, t in parts.items()})
    assert [open_path(tmp_path).matrix(module, CPU).label for module in MODULES] == [
        "nvfp4",
        "row_fp8",
        "row_fp8",
    ]


def test_only_the_config_declares_an_fp8_cache(original, tmp_path):
    declared = write_quantized(original, tmp_path / "a", "modelopt_nvfp4", kv_cache_quant_algo="FP8")
    assert open_path(declared).quant_config.fp8_cache
    scaled = write_quantized(original, tmp_path / "b", "ct_fp8_row")
    edit_tensors(scaled, {f"model.layers.{layer}.self_attn.kv_scale": torch.ones(1) for layer in range(3)})
    assert not open_path(scaled).quant_config.fp8_cache
    assert "holds scales for an fp8 cache but declares none" in open_path(scaled).notes[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "config", "message"),
    [
        ("hf_fp8", {"quant_method": "hqq"}, "quant_method=hqq"),
        ("hf_fp8", {"fmt": "e5m2"}, "fmt=e5m2"),
        ("hf_fp8", {"weight_block_size": [128, 0]}, "weight_block_size"),
        ("hf_fp8", {"weight_block_size": [64, 64]}, "weight_scale_inv .* shape"),
        ("modelopt_nvfp4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo=NVFP4_AWQ"),
        ("modelopt_nvfp4", {"group_size": 32}, "group_size=32"),
        ("modelopt_nvfp4", {"quant_algo": "FP8"}, "stored as U8"),
        ("ct_fp8_row", {"config_groups": {"a": group(type="int", num_bits=3)}}, "int3 weights"),
        ("ct_fp8_row", {"config_groups": {"a": group(symmetric=False)}}, "asymmetric"),
        ("ct_nvfp4", {"config_groups": {"a": group(num_bits=4, group_size=64)}}, "group_size=64"),
        ("ct_fp8_row", {"config_groups": None}, "config .* is damaged"),
        ("ct_fp8_row", {"ignore": ["re:("]}, "config .* is damaged"),
        ("ct_fp8_row", {"ignore": ["lm_head", UP]}, f"{UP}.weight .* stored as F8_E4M3"),
        ("ct_fp8_row", {"ignore": []}, "lm_head.weight .* stored as BF16"),
        (
            "ct_fp8_row",
            {"transform_config": {"config_groups": {"R": {"apply": [{"location": "input"}]}}}},
            "transform_config",
        ),
        ("ct_fp8_row", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_an_unknown_or_wrong_declaration_is_refused_by_name(layout, config, message, original, tmp_path):
    with pytest.raises(InputError, match=message):
        open_path(write_quantized(original, tmp_path, layout, **config))


def test_a_declaration_without_quantized_weights_is_refused(copy):
    edit_json(copy / "config.json", quantization_config=LAYOUTS["hf_fp8"][1])
    with pytest.raises(InputError, match="none of its weights is quantized"):
        open_path(copy)


def test_two_declarations_must_agree(original, tmp_path):
    write_quantized(original, tmp_path, "modelopt_w4a16")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    with pytest.raises(InputError, match=r"config.json says W4A16_NVFP4, and hf_quant_config.json FP8"):
        open_path(tmp_path)


def last_is(value):
    def change(tensor):
        changed = tensor.float()
        changed.view(-1)[-1] = value
        return changed.to(tensor.dtype)

    return change


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "part", "change", "message"),
    [
        ("hf_fp8", "weight_scale_inv", None, "lacks the tensor"),
        ("hf_fp8", "weight_scale_inv", lambda scales: scales.to(torch.uint8), "stored as U8"),
        ("hf_fp8", "weight", last_is(math.nan), "NaN"),
        ("hf_fp8", "weight_scale_inv", last_is(math.inf), "infinity"),
        ("hf_fp8", "weight_scale_inv", last_is(1e37), "makes weights infinite"),
        ("ct_fp8_row", "weight_scale", last_is(-1), "negative"),
        ("ct_fp8_row", "weight_zero_point", torch.ones(224, 1), "holds the tensor"),
        ("ct_nvfp4", "weight_global_scale", last_is(0), "makes weights infinite"),
        ("ct_nvfp4", "weight_scale", last_is(math.nan), "NaN"),
        ("modelopt_nvfp4", "weight_scale", lambda scales: scales.T, "shape"),
        ("modelopt_nvfp4", "weight_scale_2", last_is(math.nan), "NaN"),
        ("modelopt_nvfp4", "pre_quant_scale", torch.ones(192), "holds the tensor"),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(layout, part, change, message, original, tmp_path, device):
    edit_tensors(write_quantized(original, tmp_path, layout), {f"{UP}.{part}": change})
    with pytest.raises(InputError, match=message) as refusal:
        open_path(tmp_path).matrix(UP, device)
    assert f"{UP}.{part}" in str(refusal.value)
