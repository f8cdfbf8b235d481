"""Llama: optional biases in attention and in the MLP."""

from gates.checkpoint.spec import Family

FAMILY = Family(
    biases={"qkv": "attention_bias", "attn_out": "attention_bias", "gate_up": "mlp_bias", "down": "mlp_bias"},
    gguf_rope="neighbours",
)
