"""The weights of one layer of the decoder."""

from dataclasses import dataclass

from torch import Tensor

from gates.engines.native.linear import Linear
from gates.engines.native.mixture import ExpertLinear


@dataclass
class Layer:
    """Its fields are named as in `ModelSpec.roles` and `ModelSpec.vectors`. What a family lacks is None."""

    qkv: Linear
    attn_out: Linear
    attn_norm: Tensor
    mlp_norm: Tensor
    gate_up: Linear | None = None
    down: Linear | None = None
    router: Linear | None = None
    expert_gate_up: ExpertLinear | None = None
    expert_down: ExpertLinear | None = None

    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    attn_out_norm: Tensor | None = None
    mlp_out_norm: Tensor | None = None
    layer_scale: Tensor | None = None

    # Where the experts run beside the dense MLP.
    dense_out_norm: Tensor | None = None
    experts_norm: Tensor | None = None
    experts_out_norm: Tensor | None = None
    router_scale: Tensor | None = None
    """The weight of the router's own norm."""
    expert_scales: Tensor | None = None
