"""Hugging Face's FP8, which vLLM's own checkpoints share."""

from gates.checkpoint.safetensors.layouts import Fp8, Plain
from gates.checkpoint.safetensors.makers.base import Quantization, Unsupported, tile_size
from gates.checkpoint.safetensors.schemes import Inputs, Keys, cache_scheme, hugging_face_inputs
from gates.formats.base import BLOCK


def parse(keys: Keys) -> Quantization:
    if keys.get("fmt", "e4m3") != "e4m3":
        raise Unsupported(f"fmt={keys['fmt']}")
    size = keys.get("weight_block_size", [BLOCK, BLOCK])
    tiled = Fp8("weight_scale_inv", *(() if size is None else tile_size(size, "weight_block_size")))
    # Without tiles, vLLM's own FP8 checkpoints have one `weight_scale` for the tensor.
    layouts = (tiled, Plain()) if keys.get("weight_block_size") else (tiled, Fp8("weight_scale"), Plain())
    scheme = keys.get("activation_scheme", "dynamic")
    return Quantization(
        "Hugging Face FP8",
        lambda module: layouts,
        lambda module, layout: Inputs() if layout == Plain() else hugging_face_inputs(scheme, layout),
        cache_scheme(keys.get("kv_cache_scheme"), calibrated=True),
    )
