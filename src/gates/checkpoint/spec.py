"""The architecture of a model that the project's own decoder runs, and the names of its tensors."""

from dataclasses import dataclass, field
from typing import Literal

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
HEAD = "lm_head"

# A role multiplies its input by these modules' weights, stacked along `out` in this order.
ROLE_PARTS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attn_out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
LAYER_NORMS = {
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
}


def layer_module(layer: int, module: str) -> str:
    return f"model.layers.{layer}.{module}"


def role_modules(role: str, layer: int | None) -> list[str]:
    return [HEAD] if layer is None else [layer_module(layer, part) for part in ROLE_PARTS[role]]


def role_sites(layers: int) -> dict[str, tuple[str, int | None]]:
    """Module -> (role, layer), the head's included."""
    sites: dict[str, tuple[str, int | None]] = {HEAD: ("head", None)}
    for layer in range(layers):
        for role, parts in ROLE_PARTS.items():
            sites |= {layer_module(layer, part): (role, layer) for part in parts}
    return sites


@dataclass(frozen=True)
class Family:
    """How a `model_type` departs from the plain decoder."""

    biases: dict[str, str | Literal[True]] = field(default_factory=dict)
    """Role -> the config's key that gives it a bias, or True where it always has one."""
    windows: Literal["all_layers", "layer_types"] | None = None
    """The layers to which the config's `sliding_window` applies."""
    qk_norm: bool = False
    gguf_rope: Literal["halves", "neighbours"] | None = None
    """The pairs of a head that llama.cpp rotates. None where GGUF is not read under this name."""


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]
    """Radians per position for each of the head_dim / 2 pairs (i, i + head_dim / 2), scaling included."""
    windows: tuple[int | None, ...]
    """For each layer, how many tokens a query sees, itself included. None is all of them."""
    tied_head: bool
    biased_roles: frozenset[str] = frozenset()
    qk_norm: bool = False

    def part_shapes(self, role: str) -> tuple[tuple[int, int], ...]:
        """[out, in] of each of `ROLE_PARTS[role]`."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "qkv": ((queries, hidden), (keys, hidden), (keys, hidden)),
            "attn_out": ((hidden, queries),),
            "gate_up": ((inner, hidden), (inner, hidden)),
            "down": ((hidden, inner),),
        }[role]
