"""Hugging Face's FP8, which vLLM's own checkpoints share."""

from itertools import chain

from gates.checkpoint.safetensors.layouts import Fp8
from gates.checkpoint.safetensors.makers.base import (
    FP8_STATIC,
    PLAIN,
    Config,
    Foreign,
    Inputs,
    ModuleScheme,
    Quantization,
    Unsupported,
    missing_keys,
    names_in,
    refusal,
    tile_size,
)
from gates.checkpoint.safetensors.vllm_layer import VllmLayer
from gates.formats.base import BLOCK


def parse(keys: Config) -> Quantization:
    if keys.get("fmt", "e4m3") != "e4m3":
        raise Unsupported(f"fmt={keys['fmt']}")
    size = keys.get("weight_block_size", [BLOCK, BLOCK])
    tiled = Fp8("weight_scale_inv", *(() if size is None else tile_size(size, "weight_block_size")))
    # Without tiles, vLLM's own FP8 checkpoints have one `weight_scale` for the tensor.
    layouts = [tiled] if keys.get("weight_block_size") else [tiled, Fp8("weight_scale")]
    activations = keys.get("activation_scheme", "dynamic")
    quantized = tuple(ModuleScheme(each, _inputs(activations, each)) for each in layouts)
    # vLLM reads one of the two lists, and takes only whole names.
    excluded = set(names_in(keys, "ignored_layers") or names_in(keys, "modules_to_not_convert"))

    def in_vllm(layer: VllmLayer) -> tuple[ModuleScheme, ...]:
        if layer.kind == "experts":
            return PLAIN if any(name in each for name in layer.names for each in excluded) else quantized
        listed = not excluded.isdisjoint(chain(layer.names, *layer.parts))
        return PLAIN if listed or layer.kind != "linear" else quantized

    refused = missing_keys(keys, "activation_scheme")
    if keys.get("weight_block_size") and activations == "static":
        refused += (
            refusal("unsupported_scheme", "static activations and weights in blocks", "Use dynamic ones."),
        )
    # It has no cache: vLLM reads a `kv_cache_scheme` only in the configs of other makers.
    return Quantization(
        "Hugging Face FP8", lambda module: quantized + PLAIN, in_vllm=in_vllm, refused=refused
    )


def _inputs(scheme: str, layout: Fp8) -> Inputs | Foreign:
    if scheme == "static":
        return FP8_STATIC
    if scheme != "dynamic":
        return Foreign(f"activation_scheme={scheme}")
    return Inputs("fp8_group", group=layout.tile_columns) if layout.tile_columns else Inputs("fp8_token")
