"""Qwen3: norms on q and k, optional biases in attention, and a sliding window on some layers."""

from gates.checkpoint.spec import Family

FAMILY = Family(
    biases={"qkv": "attention_bias", "attn_out": "attention_bias"},
    windows="layer_types",
    qk_norm=True,
    gguf_rope="halves",
)
