"""Chooses the layers that the plug-in packs, and refuses the servers that it cannot run in."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import (
    _LOAD_FORMAT_TO_MODEL_LOADER,
    DefaultModelLoader,
    DummyModelLoader,
    RunaiModelStreamerLoader,
)
from vllm.platforms import current_platform

from gates.common.text import counted
from gates.serving.method import PackedMethod

if TYPE_CHECKING:
    from gates.serving.plugin import Bf16Config

log = init_logger("vllm.gates")  # vLLM shows only the loggers under its own

PROJECTIONS = (ColumnParallelLinear, MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear)
"""These very classes. Routers and the models' own subclasses may multiply by `weight` themselves."""
LOADERS = (DefaultModelLoader, DummyModelLoader, RunaiModelStreamerLoader)
"""Those that hand each tensor to its layer. Others write into the parameters, and would leave them zero."""


def method_for(layer: torch.nn.Module, config: "Bf16Config") -> QuantizeMethodBase | None:
    server = get_current_vllm_config()
    if obstacle := next(_obstacles(server), None):
        raise ValueError(f"--quantization {config.name} {obstacle}")
    head = type(layer) is ParallelLMHead and _head_stands_alone(server)
    if head or (type(layer) in PROJECTIONS and layer.params_dtype == torch.bfloat16):
        config.packed += 1
        return PackedMethod(config.format, head, partial(_log_counts, config))
    if not isinstance(layer, AttentionLayerBase):
        config.kept[type(layer).__name__] += 1
    return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


def _obstacles(server: VllmConfig) -> Iterator[str]:
    """vLLM itself checks the dtype and the GPU's compute capability."""
    offload, load_format = server.offload_config, server.load_config.load_format
    if not current_platform.is_cuda():
        yield f"needs an NVIDIA GPU, and this vLLM runs on {current_platform.device_name}. Remove the option."
    if server.lora_config:
        yield "cannot run with --enable-lora. Merge the adapter into the weights, or remove either option."
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        yield "keeps its weights on the GPU. Remove --cpu-offload-gb and --offload-group-size."
    if _LOAD_FORMAT_TO_MODEL_LOADER[load_format] not in LOADERS:
        yield f"cannot pack what --load-format {load_format} loads. Serve a plain checkpoint, without that."


def _head_stands_alone(server: VllmConfig) -> bool:
    """A tied head would need a second copy beside the embedding, and a drafter may read the head's weight."""
    model = server.model_config
    configs = model.hf_config, model.hf_text_config
    tied = any(getattr(each, "tie_word_embeddings", False) for each in configs)
    shared = tied or model.word_embeddings_untied_by_checkpoint or server.speculative_config
    return not shared and model.head_dtype == torch.bfloat16


def _log_counts(config: "Bf16Config") -> None:
    kept = ", ".join(f"{count} {name}" for name, count in sorted(config.kept.items())) or "none"
    packed = counted(config.packed, "layer")
    log.info_once("%s runs %s on its kernels. These keep vLLM's own method: %s.", config.name, packed, kept)
