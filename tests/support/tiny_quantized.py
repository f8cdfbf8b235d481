"""Rewrites a checkpoint in the layouts of other quantizers, without their libraries."""

import json
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file

from gates.formats.nvfp4 import Nvfp4
from support.tiny import edit_json


def _fp8(scale_name, tile, dtype=torch.float32, scale_shape=None):
    def quantize(weight):
        rows, columns = (size or whole for size, whole in zip(tile, weight.shape, strict=True))
        tiles = [band.split(columns, 1) for band in weight.float().split(rows)]
        scales = torch.tensor([[part.abs().max() / 448 for part in band] for band in tiles]).to(dtype)
        steps = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        codes = (weight / steps[: weight.shape[0], : weight.shape[1]]).clamp(-448, 448)
        return {
            "weight": codes.to(torch.float8_e4m3fn),
            scale_name: scales if scale_shape is None else scales.reshape(scale_shape),
        }

    return quantize


def _modelopt_nvfp4(weight):
    packed = Nvfp4.quantize(weight)
    return {"weight": packed.codes, "weight_scale": packed.scales, "weight_scale_2": packed.tensor_scale}


def _compressed_nvfp4(weight):
    packed = Nvfp4.quantize(weight)
    divisor = (1 / packed.tensor_scale).reshape(1)
    return {"weight_packed": packed.codes, "weight_scale": packed.scales, "weight_global_scale": divisor}


def _hugging_face(*tile):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": list(tile)}
    return _fp8("weight_scale_inv", tile), config


def _compressed(quantize, bits=8, **weights):
    weights |= {"type": "float", "num_bits": bits, "symmetric": True}
    return quantize, {
        "quant_method": "compressed-tensors",
        "format": "float-quantized" if bits == 8 else "nvfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


_HEAD = {"exclude_modules": ["lm_head"]}
# Name -> (a weight's tensors, quantization_config). Without a quant_method, it goes to hf_quant_config.json.
LAYOUTS = {
    "hf_fp8": _hugging_face(128, 128),
    "hf_fp8_1x128": _hugging_face(1, 128),
    "hf_fp8_32x16": _hugging_face(32, 16),
    "hf_fp8_48x80": _hugging_face(48, 80),
    "ct_fp8_tensor": _compressed(_fp8("weight_scale", (None, None), scale_shape=(1,)), strategy="tensor"),
    "ct_fp8_row": _compressed(_fp8("weight_scale", (1, None), torch.bfloat16), strategy="channel"),
    "ct_fp8_block": _compressed(
        _fp8("weight_scale", (128, 128), torch.bfloat16), strategy="block", block_structure=[128, 128]
    ),
    "ct_nvfp4": _compressed(_compressed_nvfp4, bits=4, strategy="tensor_group", group_size=16),
    "modelopt_fp8": (_fp8("weight_scale", (None, None), scale_shape=()), {"quant_algo": "FP8"} | _HEAD),
    "modelopt_nvfp4": (_modelopt_nvfp4, {"quant_algo": "NVFP4", "group_size": 16} | _HEAD),
    "modelopt_w4a16": (_modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"} | _HEAD),
}
# Both reach 64, which is beyond any input of a tiny model.
INPUT_SCALES = {
    "modelopt_fp8": {"input_scale": torch.tensor(64 / 448)},
    "modelopt_nvfp4": {"input_scale": torch.tensor(64 / (6 * 448))},
}


def write_quantized(source, folder, layout, skip=(), **config):
    """Quantize the layers of the single-file checkpoint in `source`, but for the modules in `skip`."""
    quantize, declared = LAYOUTS[layout]
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    modules = [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]
    fused = {}
    for module in (module for module in modules if module not in skip):
        key = re.sub("(gate|up)_proj", "gate_up", re.sub("[qkv]_proj", "qkv", module))
        fused.setdefault(key if "fp4" in layout or "w4" in layout else module, []).append(module)
    for parts in fused.values():  # NVFP4's makers give the parts of a fused matrix one global scale
        weights = [tensors.pop(f"{module}.weight") for module in parts]
        for part, value in (quantize(torch.cat(weights)) | INPUT_SCALES.get(layout, {})).items():
            by_row = len(parts) > 1 and value.ndim == 2
            values = value.split([len(weight) for weight in weights]) if by_row else [value] * len(parts)
            tensors |= {f"{module}.{part}": each.clone() for module, each in zip(parts, values, strict=True)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if routers := [name.removesuffix(".weight") for name in tensors if name.endswith(".mlp.gate.weight")]:
        key = next((key for key in ("ignore", "exclude_modules") if key in declared), "ignored_layers")
        declared = declared | {key: declared.get(key, []) + routers}
    if "quant_method" in declared:
        edit_json(folder / "config.json", quantization_config=declared | config)
    else:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": declared | config}))
    return folder


def write_gemma4_nvfp4(source, folder):
    """As ModelOpt writes Gemma 4: each expert alone and in NVFP4, an fp8 cache, and all else as it was."""
    changes, others = {}, []
    for name, stack in load_file(source / "model.safetensors").items():
        block, _, leaf = name.rpartition(".")
        if block.endswith(".experts"):
            changes[name], parts = None, leaf.split("_")[:-1]
            for number, weight in enumerate(stack):
                for part, rows in zip(parts, weight.chunk(len(parts)), strict=True):
                    changes[f"{block}.{number}.{part}_proj.weight"] = rows.clone()
        elif name.endswith("_proj.weight"):
            others.append(block)
    excluded = ["lm_head", "*.mlp*", "*.router*", "*.self_attn*", "*vision*"]
    with TemporaryDirectory() as plain:
        plain = edit_tensors(Path(shutil.copytree(source, plain, dirs_exist_ok=True)), changes)
        return write_quantized(
            plain, folder, "modelopt_nvfp4", others, kv_cache_quant_algo="FP8", exclude_modules=excluded
        )


def edit_tensors(folder, changes):
    """Name -> a tensor, a function of the present one, or None to drop it."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name, change in changes.items():
        tensors[name] = change(tensors[name]) if callable(change) else change
    kept = {name: tensor.contiguous() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, path, {"format": "pt"})
    return folder


def cache_scales(layers, q=None, k=None, v=None):
    """For `edit_tensors`. Each is a number, or one for each KV head."""
    return {
        f"model.layers.{layer}.self_attn.{part}_scale": torch.tensor(scale)
        for layer in range(layers)
        for part, scale in zip("qkv", (q, k, v), strict=True)
        if scale is not None
    }
