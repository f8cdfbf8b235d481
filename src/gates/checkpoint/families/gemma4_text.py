"""Gemma 4: Gemma 3 with normed values, full layers of their own sizes, and maybe experts beside the MLP."""

from typing import Any

from gates.checkpoint.families import gemma3_text
from gates.checkpoint.family import ATTENTION_BIASES, EXPERT_STACKS, Family, experts_in
from gates.checkpoint.gguf.architecture import (
    ROPE_DIVISORS,
    UNSCALED_ROPE,
    WINDOW,
    Config,
    GgufArchitecture,
    Hyperparameters,
    partial_rope,
)
from gates.checkpoint.spec import Mixture, ModelSpec
from gates.common.errors import InputError

_UNROTATED = 1e20
"""A rope divisor from which a pair stands still. The GGUF converter writes 1e30."""


def _spec(config: Any) -> dict[str, Any]:
    fields = gemma3_text.FAMILY.spec(config) | {"norm_offset": 0.0, "value_norm": True, "layer_scales": True}
    if config.enable_moe_block:
        sizes = config.num_experts, config.top_k_experts, config.moe_intermediate_size
        fields["mixture"] = Mixture(*sizes, frozenset(range(config.num_hidden_layers)), beside_dense=True)
    return fields


def _attention(config: Any, layer: int) -> dict[str, Any]:
    full = config.layer_types[layer] == "full_attention"
    return {"scale": 1.0, "keys_as_values": config.attention_k_eq_v and full}


def _config(spec: ModelSpec, context: int) -> Config:
    full = spec.attention[-1]  # transformers makes the last layer a full one.
    config = gemma3_text.shared_config(spec, context) | {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": full.keys_as_values,
        "global_head_dim": full.head_dim,
        "num_global_key_value_heads": full.kv_heads,
    }
    if sliding := next((each for each in spec.attention if each.window), None):
        config |= {"head_dim": sliding.head_dim, "num_key_value_heads": sliding.kv_heads}
    if mixture := spec.mixture:
        config |= {"enable_moe_block": True, "top_k_experts": mixture.chosen}
        config |= {"num_experts": mixture.experts, "moe_intermediate_size": mixture.inner}
    return config


def _from_gguf(params: Hyperparameters, common: Config) -> Config:
    layers, heads = common["num_hidden_layers"], common["num_key_value_heads"]
    sliding = params.get(gemma3_text.PATTERN)
    if not isinstance(sliding, list) or len(sliding) != layers or sliding[-1]:
        params.refuse(gemma3_text.PATTERN)
    heads = heads if isinstance(heads, list) else [heads] * layers
    if heads != [heads[0 if each else -1] for each in sliding]:
        params.refuse("attention.head_count_kv")
    full, small = common["head_dim"], params.positive("attention.key_length_swa")
    if params.get("rope.dimension_count_swa", full) != small:
        params.refuse("rope.dimension_count_swa")
    params.require({**UNSCALED_ROPE, "attention.value_length_swa": (small,)})
    divisors = params.rope_divisors(ROPE_DIVISORS, full)
    rotated = divisors.count(1)
    if not all(each >= _UNROTATED for each in divisors[rotated:]):
        raise InputError(
            f"{ROPE_DIVISORS} in {params.source} is not Gemma 4's proportional rope. Convert the model again."
        )
    rope = {"rope_type": "proportional", "rope_theta": common["rope_parameters"]["rope_theta"]}
    config = gemma3_text.shared_from_gguf(
        params, sliding, rope | partial_rope(2 * rotated, full), cap=30.0
    ) | {
        "head_dim": small,
        "global_head_dim": full,
        "num_key_value_heads": heads[0],
        "num_global_key_value_heads": heads[-1],
        "attention_k_eq_v": f"blk.{layers - 1}.attn_v.weight" not in params.tensors,
        "hidden_size_per_layer_input": 0,
    }
    if "num_experts" in common:
        config["enable_moe_block"], config["top_k_experts"] = True, common["num_experts_per_tok"]
        config["moe_intermediate_size"] = params.positive("expert_feed_forward_length")
    return config


FAMILY = Family(
    biases=ATTENTION_BIASES,
    windows="layer_types",
    experts="optional",
    qk_norm=True,
    rope_by_kind=True,
    per_layer=("head_dim", "num_key_value_heads"),
    spec=_spec,
    attention=_attention,
    accepted={
        **gemma3_text.FAMILY.accepted,
        "hidden_size_per_layer_input": (0,),
        "num_kv_shared_layers": (0,),
        "use_double_wide_mlp": (False,),
        "use_bidirectional_attention": ("vision",),  # Text stays causal.
    },
    wrapper="gemma4",
    config=_config,
    names={
        "mlp.router": ("router.proj",),
        "mlp.router.scale": ("router.scale",),
        "mlp.router.per_expert_scale": ("router.per_expert_scale",),
        **experts_in("experts", "moe.experts"),
    },
    exported_stacks=EXPERT_STACKS,
    gguf=GgufArchitecture(
        ("gemma4",), _from_gguf, reads=(WINDOW,), fused=("ffn_gate_up_exps",), rope_tensors=(ROPE_DIVISORS,)
    ),
)
