"""Finds where vLLM would refuse a quantized folder, or load it otherwise than it is read here."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import torch

from gates.checkpoint.safetensors.layouts import Fp4, Plain
from gates.checkpoint.safetensors.makers.gptq import Gptq
from gates.checkpoint.safetensors.matrices import MatrixReader
from gates.checkpoint.safetensors.scales import EXPERT, fused_parts, weight_scale
from gates.results.artifact import UNCHECKED, ArtifactDifference


def serving_issues(matrices: MatrixReader, modules: Collection[str]) -> tuple[ArtifactDifference, ...]:
    """`modules` are the matrices of the text decoder, under their stored names."""
    checks = (_unequal_scales, _unequal_schemes, _ambiguous_zeros, _plain_stacks)
    return tuple(issue for check in checks for issue in check(matrices, modules))


def _unequal_scales(matrices: MatrixReader, modules: Collection[str]) -> Iterator[ArtifactDifference]:
    """NVFP4 parts that vLLM would read with another part's global scale."""
    names = {m: f"{m}.{each.tensor_scale}" for m in modules if isinstance(each := matrices.layout(m), Fp4)}
    found = [{names[m]: weight_scale(matrices.shards, names[m]) for m in each} for each in fused_parts(names)]
    if unequal := [scales for scales in found if len(set(scales.values())) > 1]:
        values = ", ".join(f"{name} is {scale:.9g}" for name, scale in unequal[0].items())
        kept = "the gate's" if EXPERT.search(values) else "the largest"
        summary = (
            f"The parts of {len(unequal)} of its fused NVFP4 matrices have unequal global scales ({values}), "
            f"and vLLM reads all parts with {kept}."
        )
        yield {"name": "fused_scales", "summary": summary}


def _unequal_schemes(matrices: MatrixReader, modules: Collection[str]) -> Iterator[ArtifactDifference]:
    """Quantized parts that vLLM would read by another part's scheme. A layer's experts share one."""
    quantized = [module for module in modules if matrices.layout(module) != Plain()]
    experts = defaultdict(list)
    for module in filter(EXPERT.search, quantized):
        experts[EXPERT.split(module)[0]].append(module)
    fused = [*fused_parts(m for m in quantized if not EXPERT.search(m)), *experts.values()]
    found = [{matrices.schemes[module]: module for module in parts} for parts in fused]
    if unequal := [parts for parts in found if len(parts) > 1]:
        values = ", ".join(
            f"{module} is {matrices.form(module).label} with {scheme.inputs[0]} inputs"
            for scheme, module in unequal[0].items()
        )
        summary = (
            f"The parts of {len(unequal)} of its fused matrices have unequal schemes ({values}), "
            "and vLLM reads all parts by one."
        )
        yield {"name": "fused_schemes", "summary": summary}


def _ambiguous_zeros(matrices: MatrixReader, modules: Collection[str]) -> Iterator[ArtifactDifference]:
    for module in modules:
        layout, name = matrices.layout(module), f"{module}.qzeros"
        if not isinstance(layout, Gptq) or layout.symmetric:
            continue
        if layout.is_ambiguous(matrices.shards.read(name, torch.device("cpu"))):
            summary = (
                f"{name} holds a zero point of 0, which loaders of GPTQ v1 read in "
                "different ways, so a server may run other weights. Export it as gptq_v2."
            )
            yield {"name": UNCHECKED, "summary": summary}
            return


def _plain_stacks(matrices: MatrixReader, modules: Collection[str]) -> Iterator[ArtifactDifference]:
    """Stacks of experts that are stored as values, although the config calls for codes."""
    for module, stack in matrices.stacks.items():
        names = matrices.names.get(module)
        if names and matrices.layout(module) == Plain() and matrices.quantization.demands_codes(names):
            summary = (
                f"{stack} is not quantized, and the config does not exempt it, so a server "
                "may read it as codes. Add the experts to the modules that the config ignores."
            )
            yield {"name": UNCHECKED, "summary": summary}
            return
