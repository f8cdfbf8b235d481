"""Mistral: one sliding window for all layers, or none. Its GGUF and APR files lose it, and run as Llamas."""

from gates.checkpoint.families import llama
from gates.checkpoint.family import Family

FAMILY = Family(windows="all_layers", wrapper="mistral3", config=llama.FAMILY.config, plain=True)
