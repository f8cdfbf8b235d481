"""Gemma 4: Gemma 3 with normed values, full layers of their own sizes, and maybe experts beside the MLP."""

from typing import Any

from gates.checkpoint.families import gemma3_text
from gates.checkpoint.family import ATTENTION_BIASES, Family, experts_in
from gates.checkpoint.spec import Mixture


def _spec(config: Any) -> dict[str, Any]:
    fields = gemma3_text.FAMILY.spec(config) | {"norm_offset": 0.0, "value_norm": True, "layer_scales": True}
    if config.enable_moe_block:
        sizes = config.num_experts, config.top_k_experts, config.moe_intermediate_size
        fields["mixture"] = Mixture(*sizes, frozenset(range(config.num_hidden_layers)), beside_dense=True)
    return fields


def _attention(config: Any, layer: int) -> dict[str, Any]:
    full = config.layer_types[layer] == "full_attention"
    return {"scale": 1.0, "keys_as_values": config.attention_k_eq_v and full}


FAMILY = Family(
    biases=ATTENTION_BIASES,
    windows="layer_types",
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
    names={
        "mlp.router": ("router.proj",),
        "mlp.router.scale": ("router.scale",),
        "mlp.router.per_expert_scale": ("router.per_expert_scale",),
        **experts_in("experts", "moe.experts"),
    },
)
