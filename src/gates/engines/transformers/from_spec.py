"""A `ModelSpec` as a config of transformers, and its ropes as a module.

Qwen2's classes serve Llama and Mistral too: given their biases, windows and ropes, they compute the same.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gates.checkpoint.spec import ModelSpec, Rope

_CLASSES = {"llama": "qwen2", "mistral": "qwen2"}
_ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu_pytorch_tanh"}


def config_for(spec: ModelSpec, context: int) -> Any:
    from transformers import AutoConfig

    family, first = _CLASSES.get(spec.family, spec.family), spec.attention[0]
    window = next((each.window for each in spec.attention if each.window), None)
    keys = {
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
        "hidden_activation" if family.startswith("gemma") else "hidden_act": _ACTIVATIONS[spec.activation],
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "layer_types": ["sliding_attention" if each.window else "full_attention" for each in spec.attention],
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }
    if family.startswith("granite"):
        keys |= _granite(spec)
    if family.startswith("gemma"):
        keys |= _gemma(spec, window or context)
    return AutoConfig.for_model(family, **keys | _experts(spec))


def _granite(spec: ModelSpec) -> dict[str, Any]:
    return {
        "embedding_multiplier": spec.embedding_scale,
        "residual_multiplier": spec.update_scale,
        "attention_multiplier": spec.attention[0].scale,
        "logits_scaling": 1 / spec.logit_scale,
    }


def _gemma(spec: ModelSpec, window: int) -> dict[str, Any]:
    keys = {"final_logit_softcapping": spec.logit_cap, "sliding_window": window}
    if spec.family == "gemma3_text":
        return keys | {"query_pre_attn_scalar": round(spec.attention[0].scale ** -2)}
    full = spec.attention[-1]  # transformers has it so.
    return (
        keys
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": full.keys_as_values,
            "global_head_dim": full.head_dim,
            "num_global_key_value_heads": full.kv_heads,
        }
        | next(
            ({"head_dim": e.head_dim, "num_key_value_heads": e.kv_heads} for e in spec.attention if e.window),
            {},
        )
    )


def _experts(spec: ModelSpec) -> dict[str, Any]:
    if (mixture := spec.mixture) is None:
        return {"mlp_only_layers": list(range(spec.layers))} if spec.family == "qwen3_moe" else {}
    if spec.family == "gemma4_text":
        keys = {"enable_moe_block": True, "top_k_experts": mixture.chosen}
        return keys | {"num_experts": mixture.experts, "moe_intermediate_size": mixture.inner}
    if spec.family == "qwen3_moe":
        return {
            "num_experts": mixture.experts,
            "num_experts_per_tok": mixture.chosen,
            "moe_intermediate_size": mixture.inner,
            "norm_topk_prob": mixture.normalized,
            "mlp_only_layers": sorted(set(range(spec.layers)) - mixture.layers),
        }
    keys = {"num_local_experts": mixture.experts, "num_experts_per_tok": mixture.chosen}
    return keys | {"intermediate_size": mixture.inner}


class Rotation(nn.Module):
    """In place of a family's rotary embedding, since a file may hold frequencies that no config gives."""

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
