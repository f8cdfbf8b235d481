"""What a file in `families/` says: how a `model_type` departs from the plain decoder, and from its names."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Accepted = Mapping[str, tuple[object, ...]]
"""A config's key -> the values that the decoder runs, besides null."""
StoredNames = Mapping[str, tuple[str, ...]]
"""A name within a layer -> what files call it, the usual name first. `{}` stands for an expert's number.

Modules with one stored name are the rows of one matrix, in the order of `ModelSpec.modules`.
"""
_IN_LAYER = re.compile(r"(model\.layers\.\d+\.)(.+)")
_EXPERT = re.compile(r"(?<=experts\.)\d+")


@dataclass(frozen=True)
class Family:
    biases: dict[str, str | Literal[True]] = field(default_factory=dict)
    """Role -> the config's key that gives it a bias, or True where it always has one."""
    windows: Literal["all_layers", "layer_types"] | None = None
    """The layers to which the config's `sliding_window` applies."""
    qk_norm: bool = False
    partial_rope: bool = False
    """transformers heeds its `partial_rotary_factor`."""
    rope_by_kind: bool = False
    """Each of its `layer_types` has rope parameters of its own."""
    rope_aliases: tuple[str, ...] = ()
    """Older names of rope types, which its config class translates."""
    per_layer: tuple[str, ...] = ()
    """The keys that its `per_layer_config` may set."""
    spec: Callable[[Any], dict[str, Any]] = lambda config: {}
    """transformers' config -> further fields of `ModelSpec`."""
    attention: Callable[[Any, int], dict[str, Any]] = lambda config, layer: {}
    """The same for a layer's `Attention`."""
    accepted: Accepted = field(default_factory=dict)
    wrapper: str | None = None
    """The `model_type` of the multimodal model that has it as its `text_config`."""
    accepted_wrapped: Accepted = field(default_factory=dict)
    names: StoredNames = field(default_factory=dict)

    def spellings(self, name: str) -> list[str]:
        """What files call a module or a vector of the decoder, the usual name first."""
        if not (match := _IN_LAYER.fullmatch(name)):
            return [name]
        layer, own = match.groups()
        options = self.names.get(_EXPERT.sub("{}", own), (own,))
        return [layer + option.format(*_EXPERT.findall(own)) for option in options]


ATTENTION_BIASES: dict[str, str | Literal[True]] = {"qkv": "attention_bias", "attn_out": "attention_bias"}
MLP_BIASES: dict[str, str | Literal[True]] = {"gate_up": "mlp_bias", "down": "mlp_bias"}


def experts_in(
    *blocks: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> StoredNames:
    """The names of the experts under any of `blocks`, also as `stacks.unstacked` shows those of a stack."""
    leaves = {
        "gate_proj": (gate, "gate_proj", "gate_up_proj", "input_linear"),
        "up_proj": (up, "up_proj", "gate_up_proj", "input_linear"),
        "down_proj": (down, "down_proj", "output_linear"),
    }
    return {
        f"mlp.experts.{{}}.{own}": tuple(f"{block}.{{}}.{leaf}" for block in blocks for leaf in stored)
        for own, stored in leaves.items()
    }
