"""Hugging Face's FP8, which vLLM's own checkpoints share."""

from gates.checkpoint.safetensors.layouts import Fp8
from gates.checkpoint.safetensors.makers.base import (
    FP8_STATIC,
    Config,
    Foreign,
    Inputs,
    ModuleScheme,
    Quantization,
    Unsupported,
    cache_scheme,
    tile_size,
)
from gates.formats.base import BLOCK


def parse(keys: Config) -> Quantization:
    if keys.get("fmt", "e4m3") != "e4m3":
        raise Unsupported(f"fmt={keys['fmt']}")
    size = keys.get("weight_block_size", [BLOCK, BLOCK])
    tiled = Fp8("weight_scale_inv", *(() if size is None else tile_size(size, "weight_block_size")))
    # Without tiles, vLLM's own FP8 checkpoints have one `weight_scale` for the tensor.
    layouts = [tiled] if keys.get("weight_block_size") else [tiled, Fp8("weight_scale")]
    activations = keys.get("activation_scheme", "dynamic")
    schemes = (*(ModuleScheme(each, _inputs(activations, each)) for each in layouts), ModuleScheme())
    cache = cache_scheme(keys.get("kv_cache_scheme"), calibrated=True)
    return Quantization("Hugging Face FP8", lambda module: schemes, cache)


def _inputs(scheme: str, layout: Fp8) -> Inputs | Foreign:
    if scheme == "static":
        return FP8_STATIC
    if scheme != "dynamic":
        return Foreign(f"activation_scheme={scheme}")
    return Inputs("fp8_group", group=layout.tile_columns) if layout.tile_columns else Inputs("fp8_token")
