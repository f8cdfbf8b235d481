"""A GGUF file's metadata -> the keys of a config.json that computes what llama.cpp does."""

from collections.abc import Mapping

from gates.checkpoint.families import FAMILIES, choose_family
from gates.checkpoint.gguf.architecture import WINDOW, Accepted, Config, Hyperparameters
from gates.checkpoint.gguf.tensor import GgufTensor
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
_NEUTRAL: Accepted = {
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
_NEUTRAL_ROUTING: Accepted = {
    "expert_shared_feed_forward_length": (0,),
    "expert_group_count": (0, 1),
    "expert_gating_func": (1,),  # a softmax
    "expert_weights_scale": (0, 1),
    "expert_weights_norm": (True,),
}
# The converter writes these, and llama.cpp reads them for some architectures only.
_NEUTRAL_YARN: Accepted = {
    "rope.scaling.yarn_beta_fast": (32,),
    "rope.scaling.yarn_beta_slow": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
}


def gguf_config(params: Hyperparameters) -> Config:
    family, tensors = _family(params), params.tensors
    architecture = FAMILIES[family].gguf
    head_dim = params.positive("embedding_length") // params.positive("attention.head_count")
    head_dim = params.positive("attention.key_length", head_dim)
    neutral = {**_NEUTRAL, "attention.value_length": (head_dim,), "rope.dimension_count": (head_dim,)}
    params.require({key: values for key, values in neutral.items() if key not in architecture.reads})
    config = {name: params.positive(key) for name, key in _REQUIRED.items()}
    if type(config["num_hidden_layers"]) is not int:
        params.refuse("block_count")
    require_sizes_fit(config, tensors, params.source)
    if "token_embd.weight" not in tensors:
        raise InputError(f"{params.source} lacks the tensor token_embd.weight. Convert the model again.")
    config |= _experts(params, family) | {
        "model_type": family,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "num_key_value_heads": params.get("attention.head_count_kv", config["num_attention_heads"]),
        "head_dim": head_dim,
        "rope_parameters": _rope(params),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    return config | architecture.config(params, config)


def require_sizes_fit(config: Config, tensors: Mapping[str, GgufTensor], source: str) -> None:
    """Refuses a size that is larger than the tensors allow, before any list of that length is made."""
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


def mixture_config(experts: int, chosen: int) -> Config:
    """Families spell the number of experts in one of two ways."""
    return {"num_experts": experts, "num_local_experts": experts, "num_experts_per_tok": chosen}


def _family(params: Hyperparameters) -> str:
    candidates = [name for name, family in FAMILIES.items() if params.architecture in family.gguf.names]
    if not candidates:
        known = sorted({name for family in FAMILIES.values() for name in family.gguf.names})
        raise InputError(
            f"{params.source} has the architecture {params.architecture}, and GGUF is read only for "
            f"{', '.join(known)}. Run the model's safetensors with model.engine=transformers."
        )
    return choose_family(candidates, bool(params.get("expert_count")))


def _experts(params: Hyperparameters, family: str) -> Config:
    if FAMILIES[family].experts != "always" and not params.get("expert_count"):
        return {}
    if FAMILIES[family].experts == "never":
        params.refuse("expert_count")
    params.require(_NEUTRAL_ROUTING)
    return mixture_config(params.positive("expert_count"), params.positive("expert_used_count"))


def _rope(params: Hyperparameters) -> Config:
    """With llama.cpp's defaults: a factor without a type is linear, and 0 is no factor."""
    rope = {"rope_type": "default", "rope_theta": params.get("rope.freq_base", 10000.0)}
    kind = params.get("rope.scaling.type", "linear")
    factor = params.get("rope.scaling.factor", params.get("rope.scale_linear"))
    if not factor or kind == "none":
        return rope
    if kind == "yarn":
        params.require(_NEUTRAL_YARN)
        original = params.positive("rope.scaling.original_context_length", params.get("context_length"))
        rope["original_max_position_embeddings"] = original
    return rope | {"rope_type": kind, "factor": factor}
