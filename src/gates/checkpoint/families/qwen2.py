"""Qwen2: biases on q, k and v, and a sliding window on some layers."""

from gates.checkpoint.family import Family

FAMILY = Family(biases={"qkv": True}, windows="layer_types")
