"""Mistral: one sliding window for all layers, or none. Its GGUF files call it a Llama."""

from gates.checkpoint.family import Family

FAMILY = Family(windows="all_layers", wrapper="mistral3")
