"""Rewrites a checkpoint in integers: through compressed-tensors, or word by word for GPTQ and AWQ."""

import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from support.tiny import edit_json

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def write_compressed(source, folder, groups):
    """`groups` is the library's `config_groups`. Returns the weights, in fp32, as the library reads them."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor, ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    shutil.copytree(source, folder, dirs_exist_ok=True)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    modules = {name: each for name, each in model.named_modules() if hasattr(each, "quantization_scheme")}
    for module in modules.values():
        parts = module.weight.data.view(*module.weight_scale.shape, -1)
        scale, zero = calculate_qparams(parts.amin(-1), parts.amax(-1), module.quantization_scheme.weights)
        module.weight_scale.data.copy_(scale)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zero)
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(0.25)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    compressor.update_config(folder)
    weights = {}
    for name, module in modules.items():
        scheme, stored = module.quantization_scheme, dict(module.state_dict())
        if stored["weight_scale"].is_floating_point():  # The library computes in its scales' type.
            stored["weight_scale"] = stored["weight_scale"].float()
        reader = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
        weights[name] = reader.decompress(stored, scheme)["weight"].float()
    return weights


def words(values, bits, order=None, less=0):
    """Along the last axis, with `less` taken from each field of the whole word."""
    count = 32 // bits
    fields = values.numpy().astype(np.int64).reshape(len(values), -1, count)
    total = sum((fields[..., source] - less) << bits * at for at, source in enumerate(order or range(count)))
    return torch.from_numpy((total % 2**32).astype(np.uint32).view(np.int32))


def gptq(**keys):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False} | keys


def awq(**keys):
    return {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"} | keys


def quantize(weight, config):
    """An [out, in] matrix's tensors under a GPTQ or an AWQ config, and the values that they stand for."""
    bits, columns, generator = config["bits"], weight.shape[1], torch.Generator().manual_seed(0)
    group_of = torch.arange(columns) // (columns if config["group_size"] == -1 else config["group_size"])
    if config.get("desc_act"):
        group_of = group_of[torch.randperm(columns, generator=generator)]
    amax = torch.stack([weight[:, group_of == group].abs().amax(1) for group in group_of.unique()])
    scales = (amax.float() / (2 ** (bits - 1) - 1)).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not config.get("sym"):
        zeros += torch.randint(-2, 3, zeros.shape, generator=generator)
        zeros[0, :3] = torch.tensor([0, 0, 2**bits - 1])
    codes = ((weight.T / scales[group_of].float()).round() + zeros[group_of]).clamp(0, 2**bits - 1)
    values = (scales[group_of].float() * (codes - zeros[group_of])).T
    if config["quant_method"] == "awq":
        tensors = {"qweight": words(codes, 4, AWQ_ORDER), "qzeros": words(zeros, 4, AWQ_ORDER)}
    else:
        less = int(config.get("checkpoint_format") != "gptq_v2")
        tensors = {"qweight": words(codes.T, bits).T, "qzeros": words(zeros, bits, less=less)}
        tensors["g_idx"] = group_of.int()
    return {name: tensor.contiguous() for name, tensor in (tensors | {"scales": scales}).items()}, values


def write_integers(source, folder, config, transposed=False):
    """Returns the weights that the new tensors stand for. `transposed` is for GPT-2's [in, out] matrices."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors, weights = load_file(source / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith(("_proj.weight", "c_attn.weight", "c_fc.weight"))]:
        module, weight = name.removesuffix(".weight"), tensors.pop(name)
        parts, values = quantize(weight.T if transposed else weight, config)
        weights[module] = values.T if transposed else values
        tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=config)
    return weights
