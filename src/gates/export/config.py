"""A plan -> the export's config.json."""

from collections import defaultdict

import torch

from gates.checkpoint.family import Family
from gates.checkpoint.safetensors.makers.base import Config
from gates.checkpoint.safetensors.quantization import DECLARATIONS
from gates.checkpoint.safetensors.shards import NOT_FOR_TRANSFORMERS, WEIGHTS_KEY
from gates.export.names import ExportNames
from gates.export.plan import Plan
from gates.export.schemes import Scheme
from gates.formats.base import BLOCK
from gates.settings.policy import EXPERT_ROLES

_FP8: Config = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}
_INT8: Config = _FP8 | {"type": "int"}
_FP4: Config = _FP8 | {"num_bits": 4}
_NVFP4: Config = _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
_MXFP4: Config = _FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}

_FLOAT_WEIGHTS = {
    "row_fp8": ("float-quantized", _FP8 | {"strategy": "channel"}),
    "tile_fp8": ("float-quantized", _FP8 | {"strategy": "block", "block_structure": [BLOCK, BLOCK]}),
    "nvfp4": ("nvfp4-pack-quantized", _NVFP4),
    "mxfp4": ("mxfp4-pack-quantized", _MXFP4),
}
_INPUTS = {
    "bf16": None,
    "fp8_token": _FP8 | {"strategy": "token", "dynamic": True},
    "fp8_group": _FP8 | {"strategy": "group", "group_size": BLOCK, "dynamic": True},
    "fp8_static": _FP8 | {"strategy": "tensor"},
    "int8_token": _INT8 | {"strategy": "token", "dynamic": True},
    "int8_static": _INT8 | {"strategy": "tensor"},
    "nvfp4": _NVFP4 | {"dynamic": "local"},
}


def export_config(source: Config, plan: Plan, names: ExportNames) -> Config:
    config = _as_run(source, plan.tied)
    if isinstance(text := source.get("text_config"), dict):
        config["text_config"] = _as_run(text, plan.tied)
    if plan.caches or any(matrix.scheme for matrix in plan.matrices):
        config["quantization_config"] = _quantization(plan, names)
    if _is_misloaded_by_transformers(plan, names.family):
        config[WEIGHTS_KEY] = NOT_FOR_TRANSFORMERS  # It raises on a name that is no file's. vLLM reads none.
    return config


def _is_misloaded_by_transformers(plan: Plan, family: Family) -> bool:
    """It reads all quantized experts by one scheme, and drops their global scales and zero points."""
    schemes = {matrix.scheme for matrix in plan.matrices if matrix.scheme and matrix.role in EXPERT_ROLES}
    if len(schemes) > 1 or any(each.format == "nvfp4" or each.zero_points for each in schemes):
        return True
    return bool(schemes) and not family.transformers_loads_quantized_experts


def _as_run(source: Config, tied: bool) -> Config:
    """The source's config, unquantized and with the dtype bf16, in which the candidate ran."""
    kept = {key: each for key, each in source.items() if key not in (*DECLARATIONS, WEIGHTS_KEY)}
    dtypes = [key for key in ("dtype", "torch_dtype") if key in source] or ["dtype"]
    return kept | dict.fromkeys(dtypes, "bfloat16") | {"tie_word_embeddings": tied}


def _quantization(plan: Plan, names: ExportNames) -> Config:
    from compressed_tensors.quantization import QuantizationConfig  # slow, and a search asks only for plans

    targets: dict[Scheme | None, list[str]] = defaultdict(list)
    for matrix in plan.matrices:
        found = targets[matrix.scheme]
        found += [each for each in names.targets(matrix.role, matrix.layer) if each not in found]
    groups = [_group(scheme) | {"targets": found} for scheme, found in targets.items() if scheme]
    formats = {group["format"] for group in groups} or {"dense"}
    cache = _FP8 | {"strategy": "attn_head" if plan.scales_by_head else "tensor"}
    keys = {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": targets[None] + names.targets("head", None) * plan.tied,
        "kv_cache_scheme": cache if plan.caches else None,
    }
    # An older release of the library refuses the keys that a newer one would add.
    return QuantizationConfig.model_validate(keys).model_dump(mode="json", exclude_unset=True)


def _group(scheme: Scheme) -> Config:
    if scheme.format in _FLOAT_WEIGHTS:
        format, weights = _FLOAT_WEIGHTS[scheme.format]
        weights = weights | {"strategy": "tensor"} if scheme.one_scale else weights
    else:
        format = "pack-quantized" if scheme.inputs == "bf16" else "int-quantized"
        weights = _INT8 | {"num_bits": int(scheme.format[-1]), "symmetric": not scheme.zero_points}
        weights |= (
            {"strategy": "group", "group_size": scheme.group} if scheme.group else {"strategy": "channel"}
        )
    return {"format": format, "weights": weights, "input_activations": _INPUTS[scheme.inputs]}
