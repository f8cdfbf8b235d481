"""Granite-MoE: Granite's factors and Mixtral's experts."""

from gates.checkpoint.families import granite, mixtral
from gates.checkpoint.family import ATTENTION_BIASES, NUMBERED, PROJECTIONS, Family, experts_in


def _vllm_loads_experts(name: str, quantized: bool) -> bool:
    """It passes over `w1`, `w3` and `w2` in silence, and has no name for the scales of `input_linear`."""
    return not name.endswith(NUMBERED) and not (quantized and name.endswith("_linear"))


FAMILY = Family(
    biases=ATTENTION_BIASES,
    experts="always",
    spec=lambda config: granite.FAMILY.spec(config) | mixtral.FAMILY.spec(config),
    attention=granite.FAMILY.attention,
    config=lambda spec, context: granite.FAMILY.config(spec, context) | mixtral.FAMILY.config(spec, context),
    names={
        "mlp.router": ("block_sparse_moe.router.layer", "block_sparse_moe.router"),
        **experts_in("block_sparse_moe.experts", single=(PROJECTIONS, NUMBERED)),
    },
    exported_stacks={"expert_gate_up": "input_linear.weight", "expert_down": "output_linear.weight"},
    vllm_loads_experts=_vllm_loads_experts,
    gguf=granite.FAMILY.gguf,
)
