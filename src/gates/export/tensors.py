"""A plan -> the export's tensors, one matrix at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gates.checkpoint import Checkpoint
from gates.checkpoint.architecture import vector_sizes
from gates.checkpoint.safetensors.quantization import Quantization
from gates.checkpoint.spec import EMBEDDING, ModelSpec, layer_module
from gates.engines.judged import JudgedWeights
from gates.export.config import scales_by_head
from gates.export.plan import Plan
from gates.formats.bf16 import Bf16
from gates.formats.inputs import InputScheme
from gates.formats.registry import AS_STORED

Named = tuple[str, Tensor]


class Tensors:
    """`quantization` is the export's own config as it will be read, and so chooses the layouts."""

    def __init__(
        self, source: Checkpoint, weights: JudgedWeights, plan: Plan, quantization: Quantization
    ) -> None:
        self._source, self._weights, self._plan, self._quantization = source, weights, plan, quantization
        self.wider: list[str] = []
        """The tensors so far that vLLM will round to bf16. Only a source's own can be such."""

    def __iter__(self) -> Iterator[Named]:
        (embedding,) = self._weights.parts("embedding", None, AS_STORED)
        assert isinstance(embedding, Bf16)
        yield f"{EMBEDDING}.weight", embedding.values
        del embedding
        for matrix in self._plan.matrices:
            parts = self._weights.parts(matrix.role, matrix.layer, matrix.asked)
            for module, weight in zip(matrix.modules, parts, strict=True):
                tensors = self._quantization.layouts(module)[0].write(weight)
                if "weight_scale" in tensors and matrix.label.endswith("_fp8"):
                    tensors["weight_scale"] = _narrowed(tensors["weight_scale"])
                scale = tensors.get("weight_scale")
                if scale is not None and matrix.inputs.name == "bf16" and not _fits_bf16(scale):
                    self.wider.append(f"{module}.weight_scale")
                for part, tensor in (tensors | _input_scale(matrix.inputs)).items():
                    yield f"{module}.{part}", tensor
        for name in vector_sizes(self._source.spec):
            vector = _narrowed(self._source.vector(name, torch.device("cpu")))
            self.wider += [name] * (vector.dtype != torch.bfloat16)
            yield name, vector
        yield from _cache_scales(self._plan, self._source.spec)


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


def _cache_scales(plan: Plan, spec: ModelSpec) -> Iterator[Named]:
    by_head = scales_by_head(plan)
    queries = any(set(cache.q) != {1.0} for cache in plan.caches.values())
    for layer, cache in plan.caches.items():
        q, k, v = cache.scales(spec.attention[layer].kv_heads, torch.device("cpu"))
        parts = {"k": k, "v": v} | (
            {"q": q.repeat_interleave(spec.heads // spec.attention[layer].kv_heads)} if queries else {}
        )
        for part, scales in parts.items():
            shaped = scales.view(-1, 1, 1) if by_head else scales[:1]
            yield layer_module(layer, f"self_attn.{part}_scale"), shaped.clone()
