"""Llama: optional biases in attention and in the MLP."""

from gates.checkpoint.family import ATTENTION_BIASES, MLP_BIASES, Family

FAMILY = Family(biases=ATTENTION_BIASES | MLP_BIASES)
