"""llama.cpp's architectures: the family of each, and what it computes beyond a plain Llama."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gates.checkpoint.gguf.keys import Keys
from gates.checkpoint.gguf.tensor import GgufTensor
from gates.checkpoint.tensors import FLOATS, Expected, require_tensors
from gates.common.errors import InputError

ROPE_DIVISORS = "rope_freqs.weight"
_LONGROPE = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
WINDOW = "attention.sliding_window"
_PATTERN = "attention.sliding_window_pattern"
_UNSCALED: dict[str, tuple[object, ...]] = {"rope.scaling.factor": (0, 1), "rope.scale_linear": (0, 1)}
_UNROTATED = 1e20
"""A divisor from which a pair stands still. The converter writes 1e30."""

Config = dict[str, Any]
Tensors = Mapping[str, GgufTensor]


@dataclass(frozen=True)
class Architecture:
    family: str | None = None
    routed_family: str | None = None
    """That of a file with experts."""
    config: Callable[[Keys, Tensors, Config], Config] = lambda keys, tensors, plain: {}
    """The keys of config.json that it adds to those of every architecture, or replaces."""
    reads: tuple[str, ...] = ()
    """The settings that `config` takes care of, among those that are refused elsewhere."""
    neighbours: bool = False
    """Its rope pairs a head's neighbours, so the rows of q and k are permuted."""
    fused: tuple[str, ...] = ()
    """The tensors that may hold all matrices of a role."""
    rope_tensors: tuple[str, ...] = ()
    """Those that `config` reads."""
    mlp_scales: bool = True
    """llama.cpp applies the separate scales of its MLP and its experts."""


def _qwen3_moe(keys: Keys, tensors: Tensors, plain: Config) -> Config:
    usual = plain["intermediate_size"] // plain["num_experts_per_tok"]
    inner = keys.positive("expert_feed_forward_length", usual)
    return {"moe_intermediate_size": inner, "norm_topk_prob": True}


def _granite(keys: Keys, tensors: Tensors, plain: Config) -> Config:
    keys.require({"rope.scaling.finetuned": (True,)})  # Here it switches the rope off.
    return {
        "attention_multiplier": keys.positive("attention.scale", plain["head_dim"] ** -0.5),
        "embedding_multiplier": keys.positive("embedding_scale", 1.0),
        "residual_multiplier": keys.positive("residual_scale", 1.0),
        "logits_scaling": keys.positive("logit_scale"),
    }


def _gemma3(keys: Keys, tensors: Tensors, plain: Config) -> Config:
    layers, period = plain["num_hidden_layers"], keys.get(_PATTERN, 6)
    if type(period) is not int or period < 1:
        keys.refuse(_PATTERN)
    sliding = [bool(keys.get(WINDOW) and (layer + 1) % period) for layer in range(layers)]
    # The file has no key for the scores' scale. llama.cpp knows the 27B model by its depth.
    scalar = plain["hidden_size"] // plain["num_attention_heads"] if layers == 62 else plain["head_dim"]
    return _gemma(keys, sliding, plain["rope_parameters"], cap=None) | {"query_pre_attn_scalar": scalar}


def _gemma4(keys: Keys, tensors: Tensors, plain: Config) -> Config:
    layers, sliding, heads = plain["num_hidden_layers"], keys.get(_PATTERN), plain["num_key_value_heads"]
    if not isinstance(sliding, list) or len(sliding) != layers or sliding[-1]:
        keys.refuse(_PATTERN)
    heads = heads if isinstance(heads, list) else [heads] * layers
    if heads != [heads[0 if each else -1] for each in sliding]:
        keys.refuse("attention.head_count_kv")
    full, small = plain["head_dim"], keys.positive("attention.key_length_swa")
    if keys.get("rope.dimension_count_swa", full) != small:
        keys.refuse("rope.dimension_count_swa")
    keys.require(_UNSCALED | {"attention.value_length_swa": (small,)})
    divisors = _factors(keys, tensors, ROPE_DIVISORS, full)
    rotated = divisors.count(1)
    if not all(each >= _UNROTATED for each in divisors[rotated:]):
        raise InputError(
            f"{ROPE_DIVISORS} in {keys.source} is not Gemma 4's proportional rope. Convert the model again."
        )
    rope = {"rope_type": "proportional", "rope_theta": plain["rope_parameters"]["rope_theta"]}
    config = _gemma(keys, sliding, rope | _partial(2 * rotated, full), cap=30.0) | {
        "head_dim": small,
        "global_head_dim": full,
        "num_key_value_heads": heads[0],
        "num_global_key_value_heads": heads[-1],
        "attention_k_eq_v": f"blk.{layers - 1}.attn_v.weight" not in tensors,
        "hidden_size_per_layer_input": 0,
    }
    if "num_experts" in plain:
        config["enable_moe_block"], config["top_k_experts"] = True, plain["num_experts_per_tok"]
        config["moe_intermediate_size"] = keys.positive("expert_feed_forward_length")
    return config


def _gemma(keys: Keys, sliding: list[bool], full_rope: Config, cap: float | None) -> Config:
    local = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", 10000.0)}
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in sliding],
        "rope_parameters": {"sliding_attention": local, "full_attention": full_rope},
        "final_logit_softcapping": keys.get("final_logit_softcapping", cap) or None,
    } | ({"sliding_window": keys.positive(WINDOW)} if any(sliding) else {})


def _phi3(keys: Keys, tensors: Tensors, plain: Config) -> Config:
    keys.require(_UNSCALED)
    rotated = keys.positive("rope.dimension_count", plain["head_dim"])
    if rotated > plain["head_dim"]:
        keys.refuse("rope.dimension_count")
    rope = plain["rope_parameters"] | {"rope_type": "default"} | _partial(rotated, plain["head_dim"])
    original = keys.positive("rope.scaling.original_context_length", plain["max_position_embeddings"])
    if any(name in tensors for name in _LONGROPE.values()):
        rope |= {key: _factors(keys, tensors, name, rotated) for key, name in _LONGROPE.items()}
        rope |= {"rope_type": "longrope", "attention_factor": keys.positive("rope.scaling.attn_factor", 1.0)}
        rope["factor"] = plain["max_position_embeddings"] / original
    else:
        keys.require({"rope.scaling.attn_factor": (1,)})
    return {
        "rope_parameters": rope,
        "original_max_position_embeddings": original,
        "sliding_window": keys.get(WINDOW) or None,
    }


def _partial(rotated: int, head_dim: int) -> Config:
    """Rounded up, since transformers cuts off the product with `head_dim`."""
    return {"partial_rotary_factor": math.nextafter(rotated / head_dim, 1)}


def _factors(keys: Keys, tensors: Tensors, name: str, rotated: int) -> list[float]:
    """A divisor for each frequency."""
    require_tensors({name: Expected(FLOATS, ((rotated // 2,),))}, tensors, tensors, keys.source)
    values = tensors[name].values()
    if not ((values > 0) & (values < math.inf)).all():
        raise InputError(f"{name} in {keys.source} must be positive. Convert the model again.")
    return values.tolist()


_LLAMA = Architecture("llama", "mixtral", neighbours=True)
_GRANITE = Architecture(
    "granite", "granitemoe", _granite, reads=("attention.scale",), neighbours=True, mlp_scales=False
)
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral3": _LLAMA,
    "qwen2": Architecture("qwen2", mlp_scales=False),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture(None, "qwen3_moe", _qwen3_moe),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "gemma3": Architecture("gemma3_text", None, _gemma3, reads=(WINDOW,), mlp_scales=False),
    "gemma4": Architecture(
        "gemma4_text",
        "gemma4_text",
        _gemma4,
        reads=(WINDOW,),
        fused=("ffn_gate_up_exps",),
        rope_tensors=(ROPE_DIVISORS,),
    ),
    "phi3": Architecture(
        "phi3",
        None,
        _phi3,
        reads=(WINDOW, "rope.dimension_count", "rope.scaling.attn_factor"),
        fused=("attn_qkv", "ffn_up"),
        rope_tensors=tuple(_LONGROPE.values()),
        mlp_scales=False,
    ),
}
