"""A plan -> the export's tensors, one role of one layer at a time."""

from collections import defaultdict
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from gates.checkpoint.architecture import vector_sizes
from gates.checkpoint.safetensors.folder import FolderCheckpoint
from gates.checkpoint.safetensors.quantization import Quantization
from gates.checkpoint.spec import EMBEDDING, layer_module
from gates.engines.judged import JudgedWeights
from gates.export.names import ExportNames
from gates.export.plan import Plan, PlannedMatrix
from gates.formats.base import Weight
from gates.formats.bf16 import Bf16
from gates.formats.exportable import joined
from gates.formats.inputs import InputScheme
from gates.formats.registry import AS_STORED

Named = tuple[str, Tensor]

_CPU = torch.device("cpu")


class Tensors:
    """`quantization` is the export's own config as it will be read, and so chooses the layouts."""

    def __init__(
        self,
        source: FolderCheckpoint,
        weights: JudgedWeights,
        plan: Plan,
        names: ExportNames,
        quantization: Quantization,
    ) -> None:
        self._source, self._weights, self._plan = source, weights, plan
        self._names, self._quantization = names, quantization
        self.wider: list[str] = []
        """The tensors so far that vLLM will round to bf16. Only a source's own can be such."""

    def __iter__(self) -> Iterator[Named]:
        yield f"{self._names.module(EMBEDDING)}.weight", self._plain("embedding", None, AS_STORED)
        for matrix in self._plan.matrices:
            if stack := self._names.stack(matrix):
                assert self._source.spec.mixture
                rows = self._plain(matrix.role, matrix.layer, matrix.asked)
                yield stack, rows.unflatten(0, (self._source.spec.mixture.experts, -1))
            else:
                yield from self._modules(matrix)
        for own in vector_sizes(self._source.spec):
            name, vector = self._names.vector(own), _narrowed(self._source.vector(own, _CPU))
            self.wider += [name] * (vector.dtype != torch.bfloat16)
            yield name, vector
        yield from self._cache_scales()
        for name in self._source.rest.entries:
            yield name, self._source.rest.read(name, _CPU)

    def _plain(self, role: str, layer: int | None, format: str) -> Tensor:
        """All the role's rows."""
        return cast(Bf16, joined(self._weights.parts(role, layer, format))).values

    def _modules(self, matrix: PlannedMatrix) -> Iterator[Named]:
        """Parts that have one name, as Phi-3's do, are stored as one matrix."""
        parts: dict[tuple[str, InputScheme], list[Weight]] = defaultdict(list)
        weights = self._weights.parts(matrix.role, matrix.layer, matrix.asked)
        for (module, inputs), weight in zip(matrix.inputs.items(), weights, strict=True):
            parts[self._names.module(module), inputs].append(weight)
        for (module, inputs), fused in parts.items():
            tensors = self._quantization.schemes(module)[0].layout.write(joined(fused))
            if "weight_scale" in tensors and matrix.label.endswith("_fp8"):
                tensors["weight_scale"] = _narrowed(tensors["weight_scale"])
            scale = tensors.get("weight_scale")
            if scale is not None and inputs.name == "bf16" and not _fits_bf16(scale):
                self.wider.append(f"{module}.weight_scale")
            for part, tensor in (tensors | _input_scale(inputs)).items():
                yield f"{module}.{part}", tensor

    def _cache_scales(self) -> Iterator[Named]:
        spec, caches = self._source.spec, self._plan.caches
        by_head = self._plan.scales_by_head
        queries = any(set(cache.q) != {1.0} for cache in caches.values())
        for layer, cache in caches.items():
            kv_heads = spec.attention[layer].kv_heads
            q, k, v = cache.scales(kv_heads, _CPU)
            parts = {"k": k, "v": v} | ({"q": q.repeat_interleave(spec.heads // kv_heads)} if queries else {})
            for part, scales in parts.items():
                shaped = scales.view(-1, 1, 1) if by_head else scales[:1]
                yield self._names.vector(layer_module(layer, f"self_attn.{part}_scale")), shaped.clone()


def _fits_bf16(tensor: Tensor) -> bool:
    return torch.equal(tensor.bfloat16().float(), tensor.float())


def _narrowed(tensor: Tensor) -> Tensor:
    return tensor.bfloat16() if _fits_bf16(tensor) else tensor


def _input_scale(inputs: InputScheme) -> dict[str, Tensor]:
    if inputs.scale is None:
        return {}
    if inputs.name == "nvfp4":
        return {"input_global_scale": torch.tensor([1 / inputs.scale])}
    return {"input_scale": torch.tensor([inputs.scale])}
