"""Compares a written export, as any later run would read it, with what ran."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from gates.checkpoint.architecture import vector_sizes
from gates.checkpoint.safetensors.folder import FolderCheckpoint
from gates.checkpoint.safetensors.vllm import MXFP4_INPUTS
from gates.checkpoint.spec import EMBEDDING
from gates.engines.judged import JudgedWeights
from gates.engines.rounding import Rounding
from gates.export.plan import Plan
from gates.formats.exportable import codes_digest
from gates.formats.registry import AS_STORED
from gates.settings.policy import Policy

_CPU = torch.device("cpu")


def differences(
    written: FolderCheckpoint, source: FolderCheckpoint, weights: JudgedWeights, plan: Plan
) -> Iterator[str]:
    if written.spec != replace(source.spec, tied_head=plan.tied) or written.end_tokens != source.end_tokens:
        yield "the config"
    yield from (issue["summary"] for issue in written.serving_issues if issue != MXFP4_INPUTS)
    if [codes_digest([written.matrix(EMBEDDING, _CPU)])] != weights.digests("embedding", None, AS_STORED):
        yield EMBEDDING
    rounding = Rounding(Policy(), written.quant_config)
    for matrix in plan.matrices:
        digests = weights.digests(matrix.role, matrix.layer, matrix.asked)
        for (module, inputs), ran in zip(matrix.inputs.items(), digests, strict=True):
            if codes_digest([written.quant_config.fused(module, written.matrix(module, _CPU))]) != ran:
                yield module
            if rounding.inputs(module, matrix.role, matrix.layer, "decode") != inputs:
                yield f"the inputs of {module}"
    for name in vector_sizes(source.spec):
        if not torch.equal(written.vector(name, _CPU), source.vector(name, _CPU)):
            yield name
    for layer in range(source.layer_count):
        caches = rounding.cache(layer), plan.caches.get(layer)
        read, judged = (
            cache.scales(source.spec.attention[layer].kv_heads, _CPU).tolist() if cache else None
            for cache in caches
        )
        if read != judged:
            yield f"the cache of layer {layer}"
    for name in source.rest.entries:
        if name not in written.rest.entries or _bits(written, name) != _bits(source, name):
            yield name


def _bits(model: FolderCheckpoint, name: str) -> object:
    tensor = model.rest.read(name, _CPU)
    return tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes()
