"""What a folder's config files say about its quantization."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gates.checkpoint.files import first_line
from gates.checkpoint.safetensors.layouts import Fp4, Fp8, Layout, Plain
from gates.checkpoint.safetensors.schemes import (
    FP8_STATIC,
    Cache,
    Foreign,
    Inputs,
    Keys,
    cache_scheme,
    compressed_tensors_inputs,
    hugging_face_inputs,
    kind_of,
)
from gates.checkpoint.spec import EMBEDDING
from gates.checkpoint.tensors import TensorHeader
from gates.common.errors import InputError
from gates.formats.base import BLOCK
from gates.formats.nvfp4 import GROUP


@dataclass(frozen=True)
class Quantization:
    maker: str | None = None
    """None where no weight is declared quantized."""
    layouts: Callable[[str], tuple[Layout, ...]] = lambda module: (Plain(),)
    """The layouts that a module may have. The first whose tensors are all there is taken."""
    inputs: Callable[[str, Layout], Inputs | Foreign] = lambda module, layout: Inputs()
    cache: Cache | Foreign | None = None

    def layout_of(self, module: str, stored: Mapping[str, TensorHeader]) -> Layout:
        """Where none fits, the one to name in the refusal."""
        layouts = self.layouts(module)
        for layout in layouts:
            if all(
                (entry := stored.get(f"{module}.{part}")) and entry.dtype in expected.dtypes
                for part, expected in layout.tensors((1, 1)).items()
            ):
                return layout
        return layouts[0]


class _Unsupported(Exception):
    """Holds the setting, as `key=value`."""


def parse_quantization(config: Keys, source: str, modelopt_file: Keys | None = None) -> Quantization:
    keys: Any = config.get("quantization_config") or config.get("compression_config") or {}
    try:
        method = keys.get("quant_method") or ("modelopt" if "quant_algo" in keys else None)
        if str(method).startswith("modelopt") or (modelopt_file and not keys):
            return _modelopt(keys.get("quantization", keys), (modelopt_file or {}).get("quantization", {}))
        if method == "fp8":
            return _hugging_face(keys)
        if method in ("compressed-tensors", "compressed_tensors"):
            return _compressed_tensors(keys)
        if keys:
            raise _Unsupported(f"quant_method={method}")
        return Quantization()
    except _Unsupported as error:
        raise InputError(
            f"{source} is quantized with {error}, a layout that is not supported. Use a checkpoint in FP8 "
            "(Hugging Face, compressed-tensors, ModelOpt), NVFP4 (ModelOpt, compressed-tensors) or GGUF."
        ) from error
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise InputError(
            f"The quantization config of {source} is damaged ({type(error).__name__}: {first_line(error)}). "
            "Download or export the checkpoint again."
        ) from error


def _tile(value: Any, key: str) -> tuple[int, int]:
    sizes = value.split("x") if isinstance(value, str) else value  # compressed-tensors once wrote "128x128".
    if not isinstance(sizes, list) or len(sizes) != 2 or min(map(int, sizes)) < 1:
        raise ValueError(f"{key}={value} is not two positive sizes")
    return int(sizes[0]), int(sizes[1])


def _hugging_face(keys: Keys) -> Quantization:
    if keys.get("fmt", "e4m3") != "e4m3":
        raise _Unsupported(f"fmt={keys['fmt']}")
    size = keys.get("weight_block_size", [BLOCK, BLOCK])
    tiled = Fp8("weight_scale_inv", *(() if size is None else _tile(size, "weight_block_size")))
    # Without tiles, vLLM's own FP8 checkpoints have one `weight_scale` for the tensor.
    layouts = (tiled, Plain()) if keys.get("weight_block_size") else (tiled, Fp8("weight_scale"), Plain())
    scheme = keys.get("activation_scheme", "dynamic")
    return Quantization(
        "Hugging Face FP8",
        lambda module: layouts,
        lambda module, layout: Inputs() if layout == Plain() else hugging_face_inputs(scheme, layout),
        cache_scheme(keys.get("kv_cache_scheme"), calibrated=True),
    )


def _modelopt(in_config: Keys, in_file: Keys) -> Quantization:
    keys = {key: value for part in (in_file, in_config) for key, value in part.items() if value is not None}
    algorithm = keys.get("quant_algo")
    if in_file.get("quant_algo") not in (None, algorithm):
        raise ValueError(f"config.json says {algorithm}, and hf_quant_config.json {in_file['quant_algo']}")
    # ModelOpt writes no scales for a cache that it only casts.
    cache = cache_scheme(keys.get("kv_cache_scheme") or keys.get("kv_cache_quant_algo"), calibrated=False)
    if algorithm is None and cache is not None:
        return Quantization(cache=cache)
    layout: Layout
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        if keys.get("group_size", GROUP) != GROUP:
            raise _Unsupported(f"NVFP4 and group_size={keys['group_size']}")
        layout = Fp4("weight", "weight_scale_2", divides=False)
    elif algorithm == "FP8":
        layout = Fp8("weight_scale")
    else:
        raise _Unsupported(f"ModelOpt's quant_algo={algorithm}")
    inputs = {"FP8": FP8_STATIC, "NVFP4": Inputs("nvfp4", ("input_scale",))}.get(algorithm, Inputs())
    return Quantization(
        "ModelOpt",
        lambda module: (layout, Plain()),
        lambda module, found: inputs if found == layout else Inputs(),
        cache,
    )


def _compressed_tensors(keys: Keys) -> Quantization:
    if keys.get("transform_config"):
        raise _Unsupported("a transform_config")
    if (sparse := (keys.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _Unsupported(f"the sparse format {sparse}")
    cache = cache_scheme(keys.get("kv_cache_scheme"), calibrated=True)
    groups = list(((keys.get("config_groups") or {}) if cache else keys["config_groups"]).values())
    targets = {
        target: (_group_layout(group.get("weights")), compressed_tensors_inputs(group))
        for group in groups
        if any(group.get(key) for key in ("weights", "input_activations", "output_activations"))
        for target in group["targets"]
    }
    ignored = [_matcher(target) for key in ("ignore", "ignored_layers") for target in keys.get(key) or ()]
    # As in the library, a module's name wins over a pattern, and a pattern over its class.
    order = sorted(targets, key=lambda name: (name in ("Linear", "Embedding"), name.startswith("re:"), name))
    chosen = [(_matcher(target), targets[target]) for target in order]

    def scheme(module: str) -> tuple[Layout, Inputs | Foreign]:
        found = [] if any(matches(module) for matches in ignored) else chosen
        return next((each for matches, each in found if matches(module)), (Plain(), Inputs()))

    cache_only = cache is not None and not any(group.get("weights") for group in groups)
    return Quantization(
        None if cache_only else "compressed-tensors",
        lambda module: (scheme(module)[0],),
        lambda module, layout: scheme(module)[1],
        cache,
    )


def _matcher(target: str) -> Callable[[str], object]:
    if target.startswith("re:"):
        return re.compile(target.removeprefix("re:")).match
    return lambda module: target in (module, "Embedding" if module == EMBEDDING else "Linear")


def _group_layout(weights: Keys | None) -> Layout:
    if not weights:
        return Plain()
    kind = kind_of(weights)
    strategy, group = weights.get("strategy"), weights.get("group_size")
    if not weights.get("symmetric", True):
        raise _Unsupported(f"asymmetric {kind} weights")
    if kind == "float4" and group == GROUP:
        return Fp4("weight_packed", "weight_global_scale", divides=True)
    if kind == "float8":
        if strategy == "tensor":
            return Fp8("weight_scale")
        if strategy == "channel":
            return Fp8("weight_scale", 1)
        if strategy == "block":
            return Fp8("weight_scale", *_tile(weights["block_structure"], "block_structure"))
        if strategy == "group":
            return Fp8("weight_scale", *_tile([1, group], "group_size"))
    raise _Unsupported(f"{kind} weights of strategy={strategy} and group_size={group}")
