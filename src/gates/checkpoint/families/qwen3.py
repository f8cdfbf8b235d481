"""Qwen3: norms on q and k, optional biases in attention, and a sliding window on some layers."""

from gates.checkpoint.family import ATTENTION_BIASES, Family
from gates.checkpoint.gguf.architecture import GgufArchitecture

FAMILY = Family(
    biases=ATTENTION_BIASES,
    windows="layer_types",
    qk_norm=True,
    plain=True,
    gguf=GgufArchitecture(("qwen3",)),
    apr_names=("qwen3",),
)
