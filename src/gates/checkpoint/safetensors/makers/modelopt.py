"""NVIDIA's ModelOpt: one algorithm for the model, or one for each module.

The weights equal those that ModelOpt 0.49.0 dequantizes in fp32, for FP8, NVFP4 and a mix of the two.
"""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import chain

from gates.checkpoint.safetensors.layouts import Fp4, Fp8
from gates.checkpoint.safetensors.makers.base import (
    FP8_STATIC,
    PLAIN,
    Config,
    Inputs,
    ModuleScheme,
    Quantization,
    Unsupported,
    cache_scheme,
    names_in,
)
from gates.checkpoint.safetensors.vllm_layer import VllmLayer
from gates.formats.nvfp4 import GROUP

_WHOLE_MODEL = ""


def parse(config: Config, file: Config) -> Quantization:
    """`config` is the declaration in config.json, and `file` is hf_quant_config.json. Either may be empty."""
    in_config, in_file = config.get("quantization", config), file.get("quantization", {})
    keys = {key: value for part in (in_file, in_config) for key, value in part.items() if value is not None}
    algorithm = keys.get("quant_algo")
    if in_file.get("quant_algo") not in (None, algorithm):
        raise ValueError(f"config.json says {algorithm}, and hf_quant_config.json {in_file['quant_algo']}")
    # ModelOpt writes no scales for a cache that it only casts.
    cache = cache_scheme(keys.get("kv_cache_scheme") or keys.get("kv_cache_quant_algo"), calibrated=False)
    if algorithm is None and cache is not None:
        return Quantization(cache=cache)
    declared = keys.get("quantized_layers", {}) if algorithm == "MIXED_PRECISION" else {_WHOLE_MODEL: keys}
    by_name = {name: _scheme(each) for name, each in declared.items()}

    def schemes(module: str) -> tuple[ModuleScheme, ...]:
        return *[by_name[name] for name in _names(module) if name in by_name][:1], ModuleScheme()

    # vLLM reads one list: the file's only where config.json declares nothing.
    excluded = names_in(in_config or in_file, "ignore" if "ignore" in config else "exclude_modules")

    def in_vllm(layer: VllmLayer) -> tuple[ModuleScheme, ...]:
        names = [*chain(layer.names, *layer.parts)]
        if layer.kind == "experts":
            skipped = any(name in each for name in layer.names for each in excluded) or _matches(
                layer.names, excluded
            )
        else:
            skipped = _matches(names, excluded) or (layer.kind == "embedding" and _WHOLE_MODEL in by_name)
        return PLAIN if skipped else max(map(schemes, names), key=len)[:1]

    return Quantization("ModelOpt", schemes, cache, in_vllm=in_vllm)


def _matches(names: Sequence[str], excluded: Sequence[str]) -> bool:
    return any(each in name or fnmatchcase(name, each) for name in names for each in excluded)


def _names(module: str) -> Iterator[str]:
    """The names by which a config may name the module, the closest first."""
    yield module
    yield re.sub(r"\.(gate|up)_proj$", ".gate_up_proj", re.sub(r"\.[qkv]_proj$", ".qkv_proj", module))
    yield re.sub(r"(?<=\.experts)\..*", "", module)
    yield _WHOLE_MODEL


def _scheme(keys: Config) -> ModuleScheme:
    algorithm = keys.get("quant_algo")
    if algorithm == "FP8":
        return ModuleScheme(Fp8("weight_scale"), FP8_STATIC)
    if algorithm not in ("NVFP4", "W4A16_NVFP4"):
        raise Unsupported(f"ModelOpt's quant_algo={algorithm}")
    if keys.get("group_size", GROUP) != GROUP:
        raise Unsupported(f"NVFP4 and group_size={keys['group_size']}")
    inputs = Inputs("nvfp4", ("input_scale",)) if algorithm == "NVFP4" else Inputs()
    return ModuleScheme(Fp4("weight", "weight_scale_2", divides=False), inputs)
