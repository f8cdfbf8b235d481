"""The layer that vLLM builds for a stored matrix, by the names that it looks up in a quantization config."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

EXPERT = re.compile(r"\.experts\.(\d+)\.")

_FUSED_PARTS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_FUSED_INTO = {part: fused for fused, parts in _FUSED_PARTS.items() for part in parts}
# What vLLM calls an expert's matrix that is cut from a stack.
_SINGLE = {"gate_up_proj": "gate_proj", "input_linear": "gate_proj", "output_linear": "down_proj"}


class VllmLayer(NamedTuple):
    """Each name is listed in all its spellings, since vLLM translates the prefixes of a wrapper's config."""

    kind: Literal["linear", "experts", "head", "embedding"]
    names: tuple[str, ...]
    """The layer's own, such as `...self_attn.qkv_proj` or `...mlp.experts`."""
    parts: tuple[tuple[str, ...], ...]
    """Those of each matrix that is fused into it. For experts, of this matrix in the first expert."""


def vllm_layer(names: Sequence[str]) -> VllmLayer:
    """`names` are all those of one module, the stored one first."""
    leaf = names[0].rpartition(".")[2]
    if EXPERT.search(names[0]):
        blocks = _spellings(f"{EXPERT.split(name)[0]}.experts" for name in names if EXPERT.search(name))
        return VllmLayer(
            "experts", blocks, (tuple(f"{each}.0.{_SINGLE.get(leaf, leaf)}" for each in blocks),)
        )
    if not re.search(r"\.\d+\.", names[0]):
        return VllmLayer("embedding" if leaf == "embed_tokens" else "head", _spellings(names), ())
    fused, parents = _FUSED_INTO.get(leaf, leaf), _spellings(name.rpartition(".")[0] for name in names)
    parts = tuple(tuple(f"{each}.{part}" for each in parents) for part in _FUSED_PARTS.get(fused, ()))
    return VllmLayer("linear", tuple(f"{each}.{fused}" for each in parents), parts)


def _spellings(names: Iterable[str]) -> tuple[str, ...]:
    found = []
    for name in names:
        found += [name, name.replace("model.language_model.", "language_model.model.", 1)]
        found += ["language_model.lm_head"] * (name == "lm_head")
    return tuple(dict.fromkeys(found))
