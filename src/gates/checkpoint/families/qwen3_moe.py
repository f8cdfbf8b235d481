"""Qwen3-MoE: Qwen3's attention, and experts in place of the MLP in some layers or in all."""

from typing import Any

from gates.checkpoint.family import ATTENTION_BIASES, Family, experts_in
from gates.checkpoint.spec import Mixture


def _spec(config: Any) -> dict[str, Any]:
    step = config.decoder_sparse_step
    layers = frozenset(range(step - 1, config.num_hidden_layers, step)).difference(config.mlp_only_layers)
    if not (layers and config.num_experts):
        return {}
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    return {"mixture": Mixture(*sizes, layers, normalized=config.norm_topk_prob)}


FAMILY = Family(
    biases=ATTENTION_BIASES,
    windows="all_layers",
    qk_norm=True,
    spec=_spec,
    names={"mlp.router": ("mlp.gate",), **experts_in("mlp.experts")},
)
