"""Qwen2: biases on q, k and v, and a sliding window on some layers."""

from gates.checkpoint.family import Family
from gates.checkpoint.gguf.architecture import GgufArchitecture

FAMILY = Family(
    biases={"qkv": True},
    windows="layer_types",
    plain=True,
    gguf=GgufArchitecture(("qwen2",), ignores_mlp_scales=True),
    apr_names=("qwen2",),
)
