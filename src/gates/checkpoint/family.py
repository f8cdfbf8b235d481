"""`Family`: all that the project knows about one `model_type`. Each file in `families/` defines one."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from gates.checkpoint.gguf.architecture import Accepted, Config, GgufArchitecture
from gates.checkpoint.spec import ModelSpec

StoredNames = Mapping[str, tuple[str, ...]]
"""A name within a layer -> what files call it, the usual name first. `{}` stands for an expert's number.

Modules with one stored name are the rows of one matrix, in the order of `ModelSpec.modules`.
"""
_IN_LAYER = re.compile(r"(model\.layers\.\d+\.)(.+)")
_EXPERT = re.compile(r"(?<=experts\.)\d+")


@dataclass(frozen=True)
class Family:
    """Each default is that of the plainest decoder, so a family lists only how it differs."""

    # From a config.json to a `ModelSpec`.
    biases: dict[str, str | Literal[True]] = field(default_factory=dict)
    """Role -> the config's key that gives it a bias, or True where it always has one."""
    windows: Literal["all_layers", "layer_types"] | None = None
    """The layers to which the config's `sliding_window` applies."""
    experts: Literal["never", "optional", "always"] = "never"
    qk_norm: bool = False
    partial_rope: bool = False
    """transformers applies the config's `partial_rotary_factor`."""
    rope_by_kind: bool = False
    """Each of the config's `layer_types` has rope parameters of its own."""
    rope_aliases: tuple[str, ...] = ()
    """Older names of rope types, which the config class translates."""
    per_layer: tuple[str, ...] = ()
    """The keys that `per_layer_config` may set."""
    spec: Callable[[Any], dict[str, Any]] = lambda config: {}
    """transformers' config -> further fields of `ModelSpec`."""
    attention: Callable[[Any, int], dict[str, Any]] = lambda config, layer: {}
    """transformers' config and a layer -> further fields of that layer's `Attention`."""
    accepted: Accepted = field(default_factory=dict)
    wrapper: str | None = None
    """The `model_type` of the multimodal model that has this family as its `text_config`."""
    accepted_wrapped: Accepted = field(default_factory=dict)

    # From a `ModelSpec` back to transformers.
    config: Callable[[ModelSpec, int], Config] = lambda spec, context: {}
    """The keys to add to those that all families have in common, or to replace."""
    plain: bool = False
    """It departs from the plainest decoder only in biases, windows and the norms of q and k."""

    # Files.
    names: StoredNames = field(default_factory=dict)
    exported_stacks: Mapping[str, str] = field(default_factory=dict)
    """Role -> the one tensor in which an export holds all bf16 experts. Without it they are stored singly."""
    vllm_loads_experts: Callable[[str, bool], bool] = lambda name, quantized: True
    """Whether vLLM loads experts that are stored under this name of a module or a stack."""
    quantizable_router: bool = False
    """vLLM applies the quantization config to the router too."""
    transformers_loads_quantized_experts: bool = False
    """Otherwise it passes over an export's single experts, and runs random ones."""
    gguf: GgufArchitecture = field(default_factory=GgufArchitecture)
    apr_names: tuple[str, ...] = ()
    """What an APR file may call it. Empty where APR has no keys for its settings."""
    apr_config: Callable[[Callable[[str], int]], Config] = lambda positive: {}
    """Given a reader of an APR file's numbers, the further keys of its config."""

    def spellings(self, name: str) -> list[str]:
        """What files call a module or a vector of the decoder, the usual name first."""
        if not (match := _IN_LAYER.fullmatch(name)):
            return [name]
        layer, own = match.groups()
        options = self.names.get(_EXPERT.sub("{}", own), (own,))
        return [layer + option.format(*_EXPERT.findall(own)) for option in options]


ATTENTION_BIASES: dict[str, str | Literal[True]] = {"qkv": "attention_bias", "attn_out": "attention_bias"}
MLP_BIASES: dict[str, str | Literal[True]] = {"gate_up": "mlp_bias", "down": "mlp_bias"}
PROJECTIONS, NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
"""The two ways to name a single expert's gate, up and down."""
EXPERT_STACKS = {"expert_gate_up": "experts.gate_up_proj", "expert_down": "experts.down_proj"}


def experts_in(*blocks: str, single: Sequence[tuple[str, str, str]] = (PROJECTIONS,)) -> StoredNames:
    """The names of the experts under any of `blocks`, cut from a stack or stored as one of `single`."""
    gates, ups, downs = zip(*single, strict=True)
    leaves = {
        "gate_proj": (*gates, "gate_up_proj", "input_linear"),
        "up_proj": (*ups, "gate_up_proj", "input_linear"),
        "down_proj": (*downs, "output_linear"),
    }
    return {
        f"mlp.experts.{{}}.{own}": tuple(f"{block}.{{}}.{leaf}" for block in blocks for leaf in stored)
        for own, stored in leaves.items()
    }
