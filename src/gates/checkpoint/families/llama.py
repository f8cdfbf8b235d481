"""Llama: optional biases in attention and in the MLP."""

from gates.checkpoint.family import ATTENTION_BIASES, MLP_BIASES, Family
from gates.checkpoint.gguf.architecture import GgufArchitecture

FAMILY = Family(
    biases=ATTENTION_BIASES | MLP_BIASES,
    # A spec may have biases and windows that Llama's classes lack. Qwen2's take them, and compute the same.
    config=lambda spec, context: {"model_type": "qwen2"},
    plain=True,
    gguf=GgufArchitecture(("llama", "mistral3"), neighbours=True),
    apr_names=("llama", "mistral"),
)
