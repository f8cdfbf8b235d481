"""Mixtral: Mistral with experts in place of every MLP."""

from typing import Any

from gates.checkpoint.family import Family, experts_in
from gates.checkpoint.spec import Mixture


def _spec(config: Any) -> dict[str, Any]:
    sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
    return {"mixture": Mixture(*sizes, frozenset(range(config.num_hidden_layers)))}


FAMILY = Family(
    windows="all_layers",
    spec=_spec,
    names={
        "mlp.router": ("block_sparse_moe.gate", "mlp.gate"),
        **experts_in("block_sparse_moe.experts", "mlp.experts", gate="w1", up="w3", down="w2"),
    },
)
