"""A GGUF file's metadata -> the keys of a config.json that computes what llama.cpp does."""

from gates.checkpoint.gguf.architectures import ARCHITECTURES, WINDOW, Architecture, Config, Tensors
from gates.checkpoint.gguf.keys import Keys
from gates.common.errors import InputError

_REQUIRED = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
# Settings that change the computation, with the values at which they do not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "pooling_type": (0,),
    "embedding_length_per_layer_input": (0,),
    "attention.causal": (True,),
    "attention.scale": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.temperature_scale": (0,),
    WINDOW: (0,),
    "rope.scaling.type": ("none", "linear", "yarn"),
    "rope.scaling.attn_factor": (1,),
}
_NEUTRAL_ROUTING: dict[str, tuple[object, ...]] = {
    "expert_shared_feed_forward_length": (0,),
    "expert_group_count": (0, 1),
    "expert_gating_func": (1,),  # a softmax
    "expert_weights_scale": (0, 1),
    "expert_weights_norm": (True,),
}
# The converter writes these, and llama.cpp reads them for some architectures only.
_NEUTRAL_YARN: dict[str, tuple[object, ...]] = {
    "rope.scaling.yarn_beta_fast": (32,),
    "rope.scaling.yarn_beta_slow": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
}


def architecture_of(keys: Keys) -> Architecture:
    if keys.architecture not in ARCHITECTURES:
        raise InputError(
            f"{keys.source} has the architecture {keys.architecture}, and GGUF is read only for "
            f"{', '.join(ARCHITECTURES)}. Run the model's safetensors with model.engine=transformers."
        )
    return ARCHITECTURES[keys.architecture]


def gguf_config(keys: Keys, tensors: Tensors) -> Config:
    architecture = architecture_of(keys)
    head_dim = keys.positive("embedding_length") // keys.positive("attention.head_count")
    head_dim = keys.positive("attention.key_length", head_dim)
    neutral = _NEUTRAL | dict.fromkeys(("attention.value_length", "rope.dimension_count"), (head_dim,))
    keys.require({key: values for key, values in neutral.items() if key not in architecture.reads})
    config = {name: keys.positive(key) for name, key in _REQUIRED.items()}
    if type(config["num_hidden_layers"]) is not int:
        keys.refuse("block_count")
    require_held(config, tensors, keys.source)
    if "token_embd.weight" not in tensors:
        raise InputError(f"{keys.source} lacks the tensor token_embd.weight. Convert the model again.")
    config |= _family(keys, architecture) | {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "num_key_value_heads": keys.get("attention.head_count_kv", config["num_attention_heads"]),
        "head_dim": head_dim,
        "rope_parameters": _rope(keys),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    return config | architecture.config(keys, tensors, config)


def require_held(config: Config, tensors: Tensors, source: str) -> None:
    """Lists as long as these sizes are about to be made, so the tensors must bear them out first."""
    shapes = [tensor.shape for tensor in tensors.values()]
    widest = max((size for shape in shapes for size in shape), default=0)
    matrices = sum(shape[0] if len(shape) == 3 else 1 for shape in shapes)
    limits = {"num_hidden_layers": len(shapes), "num_experts": matrices // config["num_hidden_layers"]}
    limits |= dict.fromkeys(("hidden_size", "num_attention_heads", "head_dim", "global_head_dim"), widest)
    for key, most in limits.items():
        if isinstance(config.get(key), int | float) and config[key] > most:
            raise InputError(
                f"{source} claims {key}={config[key]}, which is more than its tensors hold. "
                "Download or convert the model again."
            )


def mixture_config(family: str, experts: int, chosen: int) -> Config:
    """Families spell the number of experts in one of two ways."""
    counts = dict.fromkeys(("num_experts", "num_local_experts"), experts)
    return counts | {"model_type": family, "num_experts_per_tok": chosen}


def _family(keys: Keys, architecture: Architecture) -> Config:
    if architecture.family and not keys.get("expert_count"):
        return {"model_type": architecture.family}
    if architecture.routed_family is None:
        keys.refuse("expert_count")
    keys.require(_NEUTRAL_ROUTING)
    counts = keys.positive("expert_count"), keys.positive("expert_used_count")
    return mixture_config(architecture.routed_family, *counts)


def _rope(keys: Keys) -> Config:
    """With llama.cpp's defaults: a factor without a type is linear, and 0 is no factor."""
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10000.0)}
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear"))
    if not factor or kind == "none":
        return rope
    if kind == "yarn":
        keys.require(_NEUTRAL_YARN)
        original = keys.positive("rope.scaling.original_context_length", keys.get("context_length"))
        rope["original_max_position_embeddings"] = original
    return rope | {"rope_type": kind, "factor": factor}
