"""The architecture of a model that the project's own decoder runs, and the names of its tensors.

A module has one name here, whatever a file calls it, and whether the file holds it alone, fused or stacked.
"""

from dataclasses import dataclass
from typing import Literal

from gates.settings.policy import ROUTED_ROLES

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
HEAD = "lm_head"

Site = tuple[str, int | None]
"""(role, layer). The head's layer is None."""


def layer_module(layer: int, module: str) -> str:
    return f"model.layers.{layer}.{module}"


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians per position for each of the n pairs (i, i + n). The rest of a head is not rotated."""
    gain: float = 1.0
    """A factor on the rotated part of queries and keys."""
    short_context: int | None = None
    """Tokens that are read once a sequence is longer than this are rotated by `long_frequencies`."""
    long_frequencies: tuple[float, ...] = ()


@dataclass(frozen=True)
class Attention:
    """That of one layer."""

    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float
    """The factor on the scores, most often `head_dim ** -0.5`."""
    window: int | None = None
    """How many tokens a query sees, itself included. None is all of them. Sliding layers share one size."""
    keys_as_values: bool = False
    """There is no `v_proj`: the keys' projection also gives the values."""


@dataclass(frozen=True)
class Mixture:
    experts: int
    chosen: int
    """The experts that each token takes."""
    inner: int
    layers: frozenset[int]
    normalized: bool = True
    """The softmax is over the chosen experts alone, so that their weights sum to one."""
    beside_dense: bool = False
    """The experts run beside the dense MLP and not in its place, and each branch has norms of its own."""


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    norm_eps: float
    attention: tuple[Attention, ...]
    tied_head: bool
    biased_roles: frozenset[str] = frozenset()
    qk_norm: bool = False
    value_norm: bool = False
    """Each head's values are normed, without a weight."""
    output_norms: bool = False
    """Attention and the MLP are each followed by a norm too."""
    norm_offset: float = 0.0
    """What is added to each norm's stored weight."""
    activation: Literal["silu", "gelu_tanh"] = "silu"
    embedding_scale: float = 1.0
    update_scale: float = 1.0
    """The factor on what attention and the MLP add to the residual."""
    layer_scales: bool = False
    """Each layer's output is multiplied by a stored number."""
    logit_scale: float = 1.0
    logit_cap: float | None = None
    mixture: Mixture | None = None

    @property
    def window(self) -> int | None:
        """The size of the sliding layers' window, if there are any."""
        return next((each.window for each in self.attention if each.window), None)

    def routed(self, layer: int) -> Mixture | None:
        return self.mixture if self.mixture and layer in self.mixture.layers else None

    def roles(self, layer: int) -> tuple[str, ...]:
        mixture = self.routed(layer)
        dense = ("gate_up", "down") if mixture is None or mixture.beside_dense else ()
        return ("qkv", "attn_out", *dense, *(ROUTED_ROLES if mixture else ()))

    def sites(self) -> list[Site]:
        """Those of the layers."""
        return [(role, layer) for layer in range(self.layers) for role in self.roles(layer)]

    def modules(self, role: str, layer: int | None) -> dict[str, tuple[int, int]]:
        """Module -> [out, in], in the order in which the role stacks them along `out`: expert by expert."""
        if layer is None:
            return {HEAD: (self.vocab_size, self.hidden_size)}
        return {layer_module(layer, part): shape for part, shape in self._parts(role, layer).items()}

    def module_sites(self) -> dict[str, Site]:
        """The head's included."""
        return {module: site for site in [("head", None), *self.sites()] for module in self.modules(*site)}

    def vectors(self, layer: int) -> dict[str, tuple[str, int]]:
        """What each is to the decoder -> its tensor and length. Biases are not among them."""
        hidden, head_dim, mixture = self.hidden_size, self.attention[layer].head_dim, self.routed(layer)
        norms = {"attn_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
        if self.output_norms:
            norms["attn_out_norm"] = norms["mlp_norm"]
            norms |= {"mlp_norm": "pre_feedforward_layernorm", "mlp_out_norm": "post_feedforward_layernorm"}
        found = {}
        if mixture and mixture.beside_dense:
            norms["dense_out_norm"] = "post_feedforward_layernorm_1"
            norms["experts_norm"] = "pre_feedforward_layernorm_2"
            norms["experts_out_norm"] = "post_feedforward_layernorm_2"
            found["router_scale"] = "mlp.router.scale", hidden
            found["expert_scales"] = "mlp.router.per_expert_scale", mixture.experts
        found |= {name: (f"{module}.weight", hidden) for name, module in norms.items()}
        if self.qk_norm:
            found |= {name: (f"self_attn.{name}.weight", head_dim) for name in ("q_norm", "k_norm")}
        if self.layer_scales:
            found["layer_scale"] = "layer_scalar", 1
        return {name: (layer_module(layer, tensor), size) for name, (tensor, size) in found.items()}

    def _parts(self, role: str, layer: int) -> dict[str, tuple[int, int]]:
        hidden, attention = self.hidden_size, self.attention[layer]
        queries, keys = self.heads * attention.head_dim, attention.kv_heads * attention.head_dim
        if role == "qkv":
            sizes = {"q": queries, "k": keys} | ({} if attention.keys_as_values else {"v": keys})
            return {f"self_attn.{part}_proj": (size, hidden) for part, size in sizes.items()}
        if role == "attn_out":
            return {"self_attn.o_proj": (hidden, queries)}
        mlps, inner = ["mlp"], self.intermediate_size
        if role in ROUTED_ROLES:
            assert self.mixture
            if role == "router":
                return {"mlp.router": (self.mixture.experts, hidden)}
            mlps, inner = [f"mlp.experts.{each}" for each in range(self.mixture.experts)], self.mixture.inner
        if role.endswith("down"):
            return {f"{mlp}.down_proj": (hidden, inner) for mlp in mlps}
        return {f"{mlp}.{part}_proj": (inner, hidden) for mlp in mlps for part in ("gate", "up")}
