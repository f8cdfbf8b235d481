"""The schemes of activations and of the cache that a quantization config names. Their scales are not read."""

from typing import Any, NamedTuple

from gates.checkpoint.safetensors.layouts import Fp8, Layout
from gates.formats.base import BLOCK
from gates.formats.nvfp4 import GROUP

Keys = dict[str, Any]


class Inputs(NamedTuple):
    name: str = "bf16"
    scale_names: tuple[str, ...] = ()
    """The tensors within the module, one of which holds its static scale."""
    divides: bool = False
    group: int = BLOCK


class Cache(NamedTuple):
    """An fp8 cache."""

    calibrated: bool
    """It must come with scales."""


class Foreign(NamedTuple):
    """A scheme that is not reproduced."""

    setting: str


FP8_STATIC = Inputs("fp8_static", ("input_scale", "activation_scale"))


def hugging_face_inputs(scheme: Any, layout: Layout) -> Inputs | Foreign:
    if scheme == "static":
        return FP8_STATIC
    if scheme != "dynamic":
        return Foreign(f"activation_scheme={scheme}")
    group = layout.tile_columns if isinstance(layout, Fp8) else None
    return Inputs("fp8_group", group=group) if group else Inputs("fp8_token")


def compressed_tensors_inputs(group: Keys) -> Inputs | Foreign:
    if group.get("output_activations"):
        return Foreign("output_activations")
    if not (keys := group.get("input_activations")):
        return Inputs()
    kind, dynamic, size = kind_of(keys), keys.get("dynamic", False), keys.get("group_size")
    strategy = keys.get("strategy") or ("group" if size else "tensor")
    prefix = {"float8": "fp8", "int8": "int8"}.get(kind)
    if not group.get("weights"):
        return Foreign(f"{kind} activations without quantized weights")
    if not keys.get("symmetric", True):
        return Foreign(f"asymmetric {kind} activations")
    if kind == "float4" and size == GROUP and dynamic == "local":
        return Inputs("nvfp4", ("input_global_scale",), divides=True)
    if prefix and strategy == "tensor" and not dynamic:
        return Inputs(f"{prefix}_static", ("input_scale",))
    # vLLM scales by the token for a dynamic `tensor` too.
    if dynamic is True and (prefix, strategy) in (("fp8", "token"), ("fp8", "tensor"), ("int8", "token")):
        return Inputs(f"{prefix}_token")
    if (prefix, strategy) == ("fp8", "group") and dynamic is True and isinstance(size, int) and size > 0:
        return Inputs("fp8_group", group=size)
    return Foreign(f"{kind} activations of strategy={strategy}, group_size={size} and dynamic={dynamic}")


def cache_scheme(keys: Any, calibrated: bool) -> Cache | Foreign | None:
    """From a `kv_cache_scheme` or a `kv_cache_quant_algo`."""
    if not keys:
        return None
    if isinstance(keys, str):
        return Cache(calibrated) if keys.lower() in ("fp8", "static") else Foreign(f"a KV cache in {keys}")
    strategy, dynamic, symmetric = keys.get("strategy"), keys.get("dynamic"), keys.get("symmetric", True)
    if kind_of(keys) == "float8" and strategy in (None, "tensor", "attn_head") and symmetric and not dynamic:
        return Cache(calibrated)
    return Foreign(
        f"a KV cache in {kind_of(keys)} of strategy={strategy}, symmetric={symmetric} and dynamic={dynamic}"
    )


def kind_of(keys: Keys) -> str:
    return f"{keys.get('type', 'int')}{keys.get('num_bits', 8)}"
