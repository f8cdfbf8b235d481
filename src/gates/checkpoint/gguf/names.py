"""llama.cpp's name for each tensor. Matrices that get the same name lie in that tensor one after another."""

from collections.abc import Collection, Container

from gates.checkpoint.spec import EMBEDDING, FINAL_NORM, HEAD, ModelSpec

_OUTSIDE = {EMBEDDING: "token_embd", FINAL_NORM: "output_norm", HEAD: "output"}
_MATRICES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "router": "ffn_gate_inp",
}
_FUSED = {"qkv": "attn_qkv", "gate_up": "ffn_up", "expert_gate_up": "ffn_gate_up_exps"}
_VECTORS = {
    "attn_norm": "attn_norm.weight",
    "q_norm": "attn_q_norm.weight",
    "k_norm": "attn_k_norm.weight",
    "attn_out_norm": "post_attention_norm.weight",
    "mlp_norm": "ffn_norm.weight",
    "mlp_out_norm": "post_ffw_norm.weight",
    "dense_out_norm": "post_ffw_norm_1.weight",
    "experts_norm": "pre_ffw_norm_2.weight",
    "experts_out_norm": "post_ffw_norm_2.weight",
    "router_scale": "ffn_gate_inp.scale",
    "expert_scales": "ffn_down_exps.scale",
    "layer_scale": "layer_output_scale.weight",
}


def gguf_names(spec: ModelSpec, stored: Container[str], fused: Collection[str] = ()) -> dict[str, str]:
    """Our name -> the file's. Of the tensors that may be `fused`, those count that are `stored`."""
    names = {f"{ours}.weight": f"{theirs}.weight" for ours, theirs in _OUTSIDE.items()}
    for layer in range(spec.layers):
        block = f"blk.{layer}"
        names |= {ours: f"{block}.{_VECTORS[use]}" for use, (ours, _) in spec.vectors(layer).items()}
        for role in spec.roles(layer):
            whole = _FUSED.get(role) in fused and f"{block}.{_FUSED[role]}.weight" in stored
            for module in spec.modules(role, layer):
                stem = f"{block}.{_FUSED[role]}" if whole else _alone(block, module, stored)
                names |= {f"{module}.{kind}": f"{stem}.{kind}" for kind in ("weight", "bias")}
    return names


def expert_of(module: str) -> int | None:
    *_, group, number, _ = ["", "", *module.split(".")]
    return int(number) if group == "experts" else None


def _alone(block: str, module: str, stored: Container[str]) -> str:
    stem = f"{block}.{_MATRICES[module.rpartition('.')[2]]}"
    if (expert := expert_of(module)) is None:
        return stem
    # Early Mixtral files have a tensor for each expert.
    return f"{stem}.{expert}" if f"{stem}.0.weight" in stored else f"{stem}_exps"
