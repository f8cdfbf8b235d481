"""A plan -> the export's config.json."""

from collections import defaultdict
from typing import Any

import torch

from gates.checkpoint.spec import HEAD
from gates.export.plan import Plan
from gates.export.schemes import Scheme
from gates.formats.base import BLOCK

Keys = dict[str, Any]

_FP8: Keys = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}
_INT8: Keys = _FP8 | {"type": "int"}
_FP4: Keys = _FP8 | {"num_bits": 4}
_NVFP4: Keys = _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
_MXFP4: Keys = _FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}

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


def export_config(source: Keys, plan: Plan) -> Keys:
    """It declares bf16, in which the candidate ran, whatever the source does."""
    config = {
        key: each for key, each in source.items() if key not in ("quantization_config", "compression_config")
    }
    config |= dict.fromkeys(
        [key for key in ("dtype", "torch_dtype") if key in source] or ["dtype"], "bfloat16"
    )
    config["tie_word_embeddings"] = plan.tied
    if plan.caches or any(matrix.scheme for matrix in plan.matrices):
        config["quantization_config"] = _quantization(plan)
    return config


def scales_by_head(plan: Plan) -> bool:
    return any(len(part) > 1 for cache in plan.caches.values() for part in (cache.q, cache.k, cache.v))


def _quantization(plan: Plan) -> Keys:
    from compressed_tensors.quantization import QuantizationConfig  # slow, and a search asks only for plans

    # Whole names only: vLLM matches a class's name before the names of a fused matrix's parts.
    targets: dict[Scheme | None, list[str]] = defaultdict(list)
    for matrix in plan.matrices:
        targets[matrix.scheme] += matrix.modules
    groups = [_group(scheme) | {"targets": modules} for scheme, modules in targets.items() if scheme]
    formats = {group["format"] for group in groups} or {"dense"}
    cache = _FP8 | {"strategy": "attn_head" if scales_by_head(plan) else "tensor"}
    keys = {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": targets[None] + [HEAD] * plan.tied,
        "kv_cache_scheme": cache if plan.caches else None,
    }
    # An older release of the library refuses the keys that a newer one would add.
    return QuantizationConfig.model_validate(keys).model_dump(mode="json", exclude_unset=True)


def _group(scheme: Scheme) -> Keys:
    if scheme.format in _FLOAT_WEIGHTS:
        format, weights = _FLOAT_WEIGHTS[scheme.format]
    else:
        format = "pack-quantized" if scheme.inputs == "bf16" else "int-quantized"
        weights = _INT8 | {"num_bits": int(scheme.format[-1]), "symmetric": not scheme.zero_points}
        weights |= (
            {"strategy": "group", "group_size": scheme.group} if scheme.group else {"strategy": "channel"}
        )
    return {"format": format, "weights": weights, "input_activations": _INPUTS[scheme.inputs]}
