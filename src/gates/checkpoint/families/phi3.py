"""Phi-3 and Phi-4: q, k and v in one matrix, gate and up in another, and rope on a part of each head."""

from gates.checkpoint.family import Family
from gates.checkpoint.gguf.architecture import (
    UNSCALED_ROPE,
    WINDOW,
    Config,
    GgufArchitecture,
    Hyperparameters,
    partial_rope,
)

_LONGROPE = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}


def _from_gguf(params: Hyperparameters, common: Config) -> Config:
    params.require(UNSCALED_ROPE)
    head_dim, context = common["head_dim"], common["max_position_embeddings"]
    rotated = params.positive("rope.dimension_count", head_dim)
    if rotated > head_dim:
        params.refuse("rope.dimension_count")
    rope = common["rope_parameters"] | {"rope_type": "default"} | partial_rope(rotated, head_dim)
    original = params.positive("rope.scaling.original_context_length", context)
    if any(name in params.tensors for name in _LONGROPE.values()):
        rope |= {key: params.rope_divisors(name, rotated) for key, name in _LONGROPE.items()}
        gain = params.positive("rope.scaling.attn_factor", 1.0)
        rope |= {"rope_type": "longrope", "attention_factor": gain, "factor": context / original}
    else:
        params.require({"rope.scaling.attn_factor": (1,)})
    return {
        "rope_parameters": rope,
        "original_max_position_embeddings": original,
        "sliding_window": params.get(WINDOW) or None,
    }


FAMILY = Family(
    windows="all_layers",
    partial_rope=True,
    rope_aliases=("su",),
    names={f"self_attn.{part}_proj": ("self_attn.qkv_proj",) for part in "qkv"}
    | {f"mlp.{part}_proj": ("mlp.gate_up_proj",) for part in ("gate", "up")},
    gguf=GgufArchitecture(
        ("phi3",),
        _from_gguf,
        reads=(WINDOW, "rope.dimension_count", "rope.scaling.attn_factor"),
        fused=("attn_qkv", "ffn_up"),
        rope_tensors=tuple(_LONGROPE.values()),
        ignores_mlp_scales=True,
        ignores_window=True,
    ),
)
