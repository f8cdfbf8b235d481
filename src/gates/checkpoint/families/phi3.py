"""Phi-3 and Phi-4: q, k and v in one matrix, gate and up in another, and rope on a part of each head."""

from gates.checkpoint.family import Family

FAMILY = Family(
    windows="all_layers",
    partial_rope=True,
    rope_aliases=("su",),
    names={f"self_attn.{part}_proj": ("self_attn.qkv_proj",) for part in "qkv"}
    | {f"mlp.{part}_proj": ("mlp.gate_up_proj",) for part in ("gate", "up")},
)
