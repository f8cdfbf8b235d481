"""Mixtral: Mistral with experts in place of every MLP."""

import re
from typing import Any

from gates.checkpoint.families import llama
from gates.checkpoint.family import NUMBERED, PROJECTIONS, Family, experts_in
from gates.checkpoint.gguf.architecture import Config
from gates.checkpoint.spec import Mixture, ModelSpec

_LOADED_BY_VLLM = re.compile(r"block_sparse_moe\.experts\.\d+\.(w[123]|(gate|up|down)_proj)$")


def _spec(config: Any) -> dict[str, Any]:
    sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
    return {"mixture": Mixture(*sizes, frozenset(range(config.num_hidden_layers)))}


def _config(spec: ModelSpec, context: int) -> Config:
    assert spec.mixture
    return {
        "num_local_experts": spec.mixture.experts,
        "num_experts_per_tok": spec.mixture.chosen,
        "intermediate_size": spec.mixture.inner,
    }


FAMILY = Family(
    windows="all_layers",
    experts="always",
    spec=_spec,
    config=_config,
    transformers_loads_quantized_experts=True,
    names={
        "mlp.router": ("block_sparse_moe.gate", "mlp.gate"),
        **experts_in("block_sparse_moe.experts", "mlp.experts", single=(NUMBERED, PROJECTIONS)),
    },
    # No `exported_stacks`: vLLM and transformers agree on no name for them.
    vllm_loads_experts=lambda name, quantized: bool(_LOADED_BY_VLLM.search(name)),
    gguf=llama.FAMILY.gguf,
    apr_names=("mixtral", "llama"),
)
