"""Compares a written export, as any later run would read it, with what ran."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from gates.checkpoint import Checkpoint
from gates.checkpoint.architecture import vector_sizes
from gates.checkpoint.spec import EMBEDDING
from gates.engines.judged import JudgedWeights
from gates.engines.rounding import Rounding
from gates.export.plan import Plan
from gates.formats.exportable import codes_digest
from gates.formats.inputs import InputScheme
from gates.formats.registry import AS_STORED
from gates.settings.policy import Policy

_CPU = torch.device("cpu")


def differences(written: Checkpoint, source: Checkpoint, weights: JudgedWeights, plan: Plan) -> Iterator[str]:
    if written.spec != replace(source.spec, tied_head=plan.tied) or written.end_tokens != source.end_tokens:
        yield "the config"
    yield from (hazard["name"] for hazard in written.hazards)
    if [codes_digest([written.matrix(EMBEDDING, _CPU)])] != weights.digests("embedding", None, AS_STORED):
        yield EMBEDDING
    rounding = Rounding(Policy(), written.declared)
    for matrix in plan.matrices:
        digests = weights.digests(matrix.role, matrix.layer, matrix.asked)
        for module, ran in zip(matrix.modules, digests, strict=True):
            if codes_digest([written.declared.fused(module, written.matrix(module, _CPU))]) != ran:
                yield module
            if _in_fp32(rounding.inputs(module, matrix.role, matrix.layer, "decode")) != _in_fp32(
                matrix.inputs
            ):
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


def _in_fp32(inputs: InputScheme) -> InputScheme:
    return inputs if inputs.scale is None else replace(inputs, scale=torch.tensor(inputs.scale).item())
