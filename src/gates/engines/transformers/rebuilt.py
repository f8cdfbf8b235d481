"""Puts a `Checkpoint`'s tensors into transformers' modules.

Qwen2's classes serve all the native families, and Qwen3's those with q/k norms: given their biases, windows
and rope frequencies, they compute a Llama or a Mistral.
"""

from typing import Any

import torch
from torch import Tensor, nn

from gates.checkpoint.architecture import matrix_shapes, vector_sizes
from gates.checkpoint.base import Checkpoint
from gates.checkpoint.declared import Declared
from gates.checkpoint.spec import EMBEDDING, HEAD, ModelSpec
from gates.engines.transformers.stored import StoredWeight


def rebuilds(spec: ModelSpec) -> bool:
    rope = spec.attention[0].rope
    return spec.family in ("llama", "mistral", "qwen2", "qwen3") and rope.gain == 1 and not rope.short_context


def config_for(spec: ModelSpec, context: int) -> Any:
    from transformers import AutoConfig

    windows = [each.window for each in spec.attention]
    window = next((window for window in windows if window), None)
    return AutoConfig.for_model(
        "qwen3" if spec.qk_norm else "qwen2",
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        intermediate_size=spec.intermediate_size,
        num_hidden_layers=spec.layers,
        num_attention_heads=spec.heads,
        num_key_value_heads=spec.attention[0].kv_heads,
        head_dim=spec.attention[0].head_dim,
        rms_norm_eps=float(spec.norm_eps),
        max_position_embeddings=context,
        tie_word_embeddings=spec.tied_head,
        use_sliding_window=window is not None,
        sliding_window=window,
        layer_types=["sliding_attention" if window else "full_attention" for window in windows],
    )


def fill(
    module: Any, checkpoint: Checkpoint, declared: Declared, device: torch.device
) -> dict[str, StoredWeight]:
    """Give an empty module its weights. Returns those that are stored quantized."""

    def assign(name: str, values: Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, nn.Parameter(values, requires_grad=False))

    for part in module.modules():
        if isinstance(part, nn.Linear):
            part.register_parameter("bias", None)
    quantized = {}
    for name in matrix_shapes(checkpoint.spec):
        weight = declared.fused(name, checkpoint.matrix(name, device))
        assign(f"{name}.weight", weight.dequantize())
        if weight.label != "bf16":
            quantized[f"{name}.weight"] = StoredWeight(weight.label, weight.nbytes)
    for name in vector_sizes(checkpoint.spec):
        assign(name, checkpoint.vector(name, device))
    if checkpoint.spec.tied_head:
        module.get_submodule(HEAD).weight = module.get_submodule(EMBEDDING).weight
        if tied := quantized.get(f"{EMBEDDING}.weight"):
            quantized[f"{HEAD}.weight"] = tied
    rope = module.model.rotary_emb
    rope.inv_freq = rope.original_inv_freq = torch.tensor(
        checkpoint.spec.attention[0].rope.frequencies, device=device
    )
    return quantized
