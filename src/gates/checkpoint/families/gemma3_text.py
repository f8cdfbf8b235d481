"""Gemma 3: GELU, a norm on either side of each block, and sliding layers with a rope of their own."""

from gates.checkpoint.family import ATTENTION_BIASES, Family
from gates.checkpoint.gguf.architecture import WINDOW, Config, GgufArchitecture, Hyperparameters
from gates.checkpoint.spec import ModelSpec

PATTERN = "attention.sliding_window_pattern"


def shared_config(spec: ModelSpec, context: int) -> Config:
    """The keys that Gemma 3 and 4 share. Both need a window, even if no layer slides."""
    return {"final_logit_softcapping": spec.logit_cap, "sliding_window": spec.window or context}


def shared_from_gguf(
    params: Hyperparameters, sliding: list[bool], full_rope: Config, cap: float | None
) -> Config:
    """The keys that Gemma 3 and 4 share. `sliding` has a flag for each layer, and `cap` is a default."""
    local = {"rope_type": "default", "rope_theta": params.positive("rope.freq_base_swa", 10000.0)}
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in sliding],
        "rope_parameters": {"sliding_attention": local, "full_attention": full_rope},
        "final_logit_softcapping": params.get("final_logit_softcapping", cap) or None,
    } | ({"sliding_window": params.positive(WINDOW)} if any(sliding) else {})


def _config(spec: ModelSpec, context: int) -> Config:
    return shared_config(spec, context) | {"query_pre_attn_scalar": round(spec.attention[0].scale ** -2)}


def _from_gguf(params: Hyperparameters, common: Config) -> Config:
    layers, period = common["num_hidden_layers"], params.get(PATTERN, 6)
    if type(period) is not int or period < 1:
        params.refuse(PATTERN)
    sliding = [bool(params.get(WINDOW) and (layer + 1) % period) for layer in range(layers)]
    config = shared_from_gguf(params, sliding, common["rope_parameters"], cap=None)
    # The file has no key for the scores' scale. llama.cpp knows the 27B model by its depth.
    scalar = common["hidden_size"] // common["num_attention_heads"] if layers == 62 else common["head_dim"]
    return config | {"query_pre_attn_scalar": scalar}


FAMILY = Family(
    biases=ATTENTION_BIASES,
    windows="layer_types",
    qk_norm=True,
    rope_by_kind=True,
    spec=lambda config: {
        "output_norms": True,
        "norm_offset": 1.0,
        "activation": "gelu_tanh",
        "embedding_scale": config.hidden_size**0.5,
        "logit_cap": config.final_logit_softcapping,
    },
    attention=lambda config, layer: {"scale": config.query_pre_attn_scalar**-0.5},
    accepted={
        "hidden_act": ("gelu_pytorch_tanh",),
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
        "attn_logit_softcapping": (),
        "use_bidirectional_attention": (False,),
    },
    wrapper="gemma3",
    # vLLM applies this cap in a wrapper, and transformers does not.
    accepted_wrapped={"final_logit_softcapping": ()},
    config=_config,
    gguf=GgufArchitecture(("gemma3",), _from_gguf, reads=(WINDOW,), ignores_mlp_scales=True),
)
