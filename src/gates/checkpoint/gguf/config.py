"""A GGUF file's metadata -> the keys of a config.json."""

from collections.abc import Mapping
from typing import Any

from gates.checkpoint.families import FAMILIES
from gates.checkpoint.tensors import TensorHeader
from gates.common.errors import InputError

ARCHITECTURES = tuple(name for name, family in FAMILIES.items() if family.gguf_rope)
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
    "expert_count": (0,),
    "pooling_type": (0,),
    "attention.causal": (True,),
    "attention.scale": (0,),
    "attention.sliding_window": (0,),
    "rope.scaling.type": ("none", "linear"),
    "rope.scaling.attn_factor": (1,),
}


def gguf_config(
    metadata: Mapping[str, Any], tensors: Mapping[str, TensorHeader], source: str
) -> dict[str, Any]:
    family = metadata.get("general.architecture")
    if family not in ARCHITECTURES:
        raise InputError(
            f"{source} has the architecture {family}, and GGUF is read only for {', '.join(ARCHITECTURES)}. "
            "Run the model's safetensors with model.engine=transformers."
        )
    own = {key.partition(".")[2]: value for key, value in metadata.items() if key.startswith(f"{family}.")}
    for key in _REQUIRED.values():
        if not isinstance(own.get(key), int | float) or not own[key] > 0:
            raise InputError(f"{source} has no positive number for {family}.{key}. Convert the model again.")
    if "token_embd.weight" not in tensors:
        raise InputError(f"{source} lacks the tensor token_embd.weight. Convert the model again.")
    head_dim = own.get("attention.key_length", own["embedding_length"] // own["attention.head_count"])
    whole_heads = {"attention.value_length": (head_dim,), "rope.dimension_count": (head_dim,)}
    for key, values in (_NEUTRAL | whole_heads).items():
        if key in own and own[key] not in values:
            raise InputError(
                f"{source} has {family}.{key}={own[key]}, which the gates engine does not run. "
                "Run the model's safetensors with model.engine=transformers."
            )
    return {name: own[key] for name, key in _REQUIRED.items()} | {
        "model_type": family,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "num_key_value_heads": own.get("attention.head_count_kv", own["attention.head_count"]),
        "head_dim": head_dim,
        "rope_parameters": _rope(own),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "bos_token_id": None,
        "eos_token_id": None,
    }


def _rope(own: Mapping[str, Any]) -> dict[str, Any]:
    """With llama.cpp's defaults: a factor without a type is linear, and 0 is no factor."""
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 10000.0)}
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    if factor and own.get("rope.scaling.type") != "none":
        rope |= {"rope_type": "linear", "factor": factor}
    return rope
