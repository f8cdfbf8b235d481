"""Finds where vLLM would refuse a quantized folder, or load it otherwise than it is read here."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import chain

import torch

from gates.checkpoint.family import Family
from gates.checkpoint.safetensors.layouts import Fp4, Mx, Plain
from gates.checkpoint.safetensors.makers.base import PLAIN, VLLM, ModuleScheme
from gates.checkpoint.safetensors.makers.gptq import Gptq
from gates.checkpoint.safetensors.matrices import MatrixReader
from gates.checkpoint.safetensors.scales import fused_parts, weight_scale
from gates.checkpoint.safetensors.vllm_layer import EXPERT
from gates.results.artifact import ArtifactDifference

MXFP4_INPUTS: ArtifactDifference = {
    "name": "mxfp4_inputs",
    "summary": f"On a GPU with FP4 units, {VLLM} rounds the inputs of mxfp4 matrices to 4 bits, "
    "which was not judged.",
}


def serving_issues(
    matrices: MatrixReader, modules: Collection[str], routers: Collection[str], family: Family | None
) -> tuple[ArtifactDifference, ...]:
    """`modules` are the text decoder's matrices under their stored names, and `routers` are among them."""
    unequal = _unequal_groups(matrices, modules)
    built = {module: matrices.schemes_in_vllm(module) for module in modules}
    if not (family and family.quantizable_router):  # Most of vLLM's routers are plain in any case.
        built |= dict.fromkeys(routers, PLAIN if family else None)
    built |= dict.fromkeys(chain(*unequal))
    return (
        *matrices.quantization.refused,
        *_unloaded_names(matrices, modules, family or Family()),
        *_other_schemes(matrices, built),
        *_unequal_scales(matrices, modules),
        *_unequal_schemes(matrices, unequal),
        *_ambiguous_zeros(matrices, modules),
        *_mxfp4_inputs(matrices, modules),
    )


def _unloaded_names(
    matrices: MatrixReader, modules: Collection[str], family: Family
) -> Iterator[ArtifactDifference]:
    for module in filter(EXPERT.search, modules):
        name = matrices.stacks.get(module, module)
        if not family.vllm_loads_experts(name, matrices.layout(module) != Plain()):
            summary = (
                f"{VLLM} does not load experts under the name {name}. It fails, or starts without them. "
                "Export the model again, for which export.path writes the names that it loads."
            )
            yield {"name": "expert_names", "summary": summary}
            return


def _other_schemes(
    matrices: MatrixReader, in_vllm: Mapping[str, Collection[ModuleScheme] | None]
) -> Iterator[ArtifactDifference]:
    """Matrices that are stored in another scheme than the one that vLLM takes from the config."""
    found: dict[str, list[tuple[str, ModuleScheme]]] = defaultdict(list)
    for module, built in in_vllm.items():
        stored = matrices.schemes[module]
        if built is not None and stored not in built:
            scheme = next(iter(built))
            name = "exclusions" if Plain() in (stored.layout, scheme.layout) else "overlapping_targets"
            found[name].append((module, scheme))
    for name, ((module, scheme), *others) in found.items():
        more = f" So it is with {len(others)} more matrices." if others else ""
        remedy = (
            "List exactly the plain modules as excluded" if name == "exclusions" else "Give each one target"
        )
        summary = (
            f"{matrices.stacks.get(module, module)} is stored as {_label(matrices, module)}, and by the "
            f"config {VLLM} would run it as {_label(matrices, module, scheme)}.{more} {remedy}."
        )
        yield {"name": name, "summary": summary}


def _label(matrices: MatrixReader, module: str, scheme: ModuleScheme | None = None) -> str:
    layout, inputs = scheme or matrices.schemes[module]
    return f"{layout.form(matrices.shapes[module][1]).label} with {inputs[0]} inputs"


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


def _unequal_groups(matrices: MatrixReader, modules: Collection[str]) -> list[list[str]]:
    """The parts of each fused matrix that has several schemes. A layer's experts count as one matrix."""
    experts = defaultdict(list)
    for module in filter(EXPERT.search, modules):
        experts[EXPERT.split(module)[0]].append(module)
    fused = [*fused_parts(m for m in modules if not EXPERT.search(m)), *experts.values()]
    return [parts for parts in fused if len({matrices.schemes[module] for module in parts}) > 1]


def _unequal_schemes(matrices: MatrixReader, unequal: list[list[str]]) -> Iterator[ArtifactDifference]:
    if unequal:
        examples = {matrices.schemes[module]: module for module in unequal[0]}.values()
        values = ", ".join(f"{module} is {_label(matrices, module)}" for module in examples)
        summary = (
            f"The parts of {len(unequal)} of its fused matrices have unequal schemes ({values}), "
            "and vLLM reads all parts by one, or fails."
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
            yield {"name": "zero_points", "summary": summary}
            return


def _mxfp4_inputs(matrices: MatrixReader, modules: Collection[str]) -> Iterator[ArtifactDifference]:
    """vLLM has one scheme for dense MXFP4 matrices, whatever the config says of their inputs."""
    if any(isinstance(matrices.layout(module), Mx) and not EXPERT.search(module) for module in modules):
        yield MXFP4_INPUTS
