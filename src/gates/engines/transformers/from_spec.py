"""A `ModelSpec` as a config of transformers, and its ropes as a module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gates.checkpoint.families import FAMILIES
from gates.checkpoint.spec import ModelSpec, Rope


def config_for(spec: ModelSpec, context: int) -> Any:
    from transformers import AutoConfig

    first = spec.attention[0]
    keys: dict[str, Any] = {
        "model_type": spec.family,
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.intermediate_size,
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": first.kv_heads,
        "head_dim": first.head_dim,
        "rms_norm_eps": float(spec.norm_eps),
        "max_position_embeddings": context,
        "tie_word_embeddings": spec.tied_head,
        "use_sliding_window": spec.window is not None,
        "sliding_window": spec.window,
        "layer_types": ["sliding_attention" if each.window else "full_attention" for each in spec.attention],
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }
    return AutoConfig.for_model(**keys | FAMILIES[spec.family].config(spec, context))


class Rotation(nn.Module):
    """Replaces a model's rotary embedding, since a file may hold frequencies that no config gives."""

    def __init__(self, spec: ModelSpec, layer_types: Sequence[str]) -> None:
        super().__init__()
        self._ropes: dict[str | None, Rope] = {None: spec.attention[0].rope}
        self._ropes.update(zip(layer_types, (each.rope for each in spec.attention), strict=True))

    def forward(
        self, x: Tensor, position_ids: Tensor, layer_type: str | None = None
    ) -> tuple[Tensor, Tensor]:
        rope = self._ropes[layer_type]
        frequencies = x.new_tensor(rope.frequencies)
        if rope.short_context is not None:
            long = position_ids.amax(1)[:, None, None] >= rope.short_context
            frequencies = torch.where(long, x.new_tensor(rope.long_frequencies), frequencies)
        angles = position_ids[..., None].float() * frequencies
        angles = torch.cat((angles, angles), dim=-1)
        return angles.cos() * rope.gain, angles.sin() * rope.gain
