"""Qwen3-MoE: Qwen3's attention, and experts in place of the MLP in some layers or in all."""

from typing import Any

from gates.checkpoint.family import ATTENTION_BIASES, EXPERT_STACKS, Family, experts_in
from gates.checkpoint.gguf.architecture import Config, GgufArchitecture, Hyperparameters
from gates.checkpoint.spec import Mixture, ModelSpec


def _spec(config: Any) -> dict[str, Any]:
    step = config.decoder_sparse_step
    layers = frozenset(range(step - 1, config.num_hidden_layers, step)).difference(config.mlp_only_layers)
    if not (layers and config.num_experts):
        return {}
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    return {"mixture": Mixture(*sizes, layers, normalized=config.norm_topk_prob)}


def _config(spec: ModelSpec, context: int) -> Config:
    dense = {"mlp_only_layers": [layer for layer in range(spec.layers) if not spec.routed(layer)]}
    if spec.mixture is None:
        return dense
    return dense | {
        "num_experts": spec.mixture.experts,
        "num_experts_per_tok": spec.mixture.chosen,
        "moe_intermediate_size": spec.mixture.inner,
        "norm_topk_prob": spec.mixture.normalized,
    }


def _from_gguf(params: Hyperparameters, common: Config) -> Config:
    usual = common["intermediate_size"] // common["num_experts_per_tok"]
    inner = params.positive("expert_feed_forward_length", usual)
    return {"moe_intermediate_size": inner, "norm_topk_prob": True}


FAMILY = Family(
    biases=ATTENTION_BIASES,
    windows="all_layers",
    experts="always",
    qk_norm=True,
    spec=_spec,
    config=_config,
    quantizable_router=True,
    transformers_loads_quantized_experts=True,
    names={"mlp.router": ("mlp.gate",), **experts_in("mlp.experts")},
    exported_stacks=EXPERT_STACKS,
    gguf=GgufArchitecture(("qwen3moe",), _from_gguf),
    apr_names=("qwen3_moe", "qwen3moe"),
    apr_config=lambda positive: {
        "moe_intermediate_size": positive("moe_intermediate_size"),
        "norm_topk_prob": True,
    },
)
