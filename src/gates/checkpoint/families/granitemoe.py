"""Granite-MoE: Granite's factors and Mixtral's experts."""

from gates.checkpoint.families import granite, mixtral
from gates.checkpoint.family import ATTENTION_BIASES, Family, experts_in

FAMILY = Family(
    biases=ATTENTION_BIASES,
    experts="always",
    spec=lambda config: granite.FAMILY.spec(config) | mixtral.FAMILY.spec(config),
    attention=granite.FAMILY.attention,
    config=lambda spec, context: granite.FAMILY.config(spec, context) | mixtral.FAMILY.config(spec, context),
    names={
        "mlp.router": ("block_sparse_moe.router.layer", "block_sparse_moe.router"),
        **experts_in("block_sparse_moe.experts", gate="w1", up="w3", down="w2"),
    },
    exported_stacks={"expert_gate_up": "input_linear.weight", "expert_down": "output_linear.weight"},
    gguf=granite.FAMILY.gguf,
)
