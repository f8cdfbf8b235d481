"""A model's modules for one policy, over weights that are held at their own size."""

import copy
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gates.common.errors import InputError
from gates.engines.native import torch_ops
from gates.engines.native.dense import DenseMatrix
from gates.engines.native.heads import make_head
from gates.engines.transformers.base import TransformersModel
from gates.engines.transformers.lazy import LazyTensor
from gates.engines.transformers.loaded import CompactMatrix, LoadedWeight, LoadPlan, moved
from gates.engines.transformers.roles import is_stack
from gates.engines.transformers.spread import Spread
from gates.engines.transformers.upcast import UpcastTensor, WeightUse
from gates.formats.registry import AS_STORED, HEAD_ONLY, find_format
from gates.settings.policy import Policy


class LoadedModule(NamedTuple):
    module: Any
    weights: dict[str, LoadedWeight]
    """By the name of each of its matrices."""


class WeightSizes(NamedTuple):
    by_layer: Counter[int | None]
    """Bytes by layer, with None for the weights outside the layers."""
    upcasting: int
    """The most that one matrix takes while it is quantized or multiplied."""


def build_module(model: TransformersModel, policy: Policy, spread: Spread) -> LoadedModule:
    """A new copy of the modules. Engines of one model share each matrix that they load alike."""
    lazy = model.lazy_module
    tensors = itertools.chain(lazy.parameters(), lazy.buffers())
    module, weights = copy.deepcopy(lazy, {id(tensor): tensor for tensor in tensors}), {}
    plans = _load_plans(model, policy)
    for path, owner in module.named_modules():
        layer = model.roles.layer_of(path)
        device, home = spread.runs_on(layer), spread.home(layer)
        for attribute, values in [*owner.named_buffers(recurse=False, remove_duplicate=False)]:
            setattr(owner, attribute, values.to(device))
        for attribute, values in [*owner.named_parameters(recurse=False, remove_duplicate=False)]:
            if plan := plans.get(name := f"{path}.{attribute}".lstrip(".")):
                weights[name] = model.load_weight(values, plan, device, home)
                if policy.head in HEAD_ONLY and owner is module.get_output_embeddings():
                    weights[name] = _replace_head(owner, weights[name], policy.head, device, home)
                use = WeightUse(f"{path} in {model.name}", weights[name].matrices, plan.stacked)
                values = UpcastTensor(
                    use, values.shape, torch.empty(0, device=device).device
                )  # with its index
            else:
                values = values.to(device)
            setattr(owner, attribute, nn.Parameter(values, requires_grad=False))
    return LoadedModule(module, weights)


def weight_sizes(model: TransformersModel, policies: Sequence[Policy]) -> WeightSizes:
    """What engines with these policies hold together, known before any matrix is read."""
    sizes: dict[object, tuple[str, int]] = {}
    upcasting = 0.0
    for policy in (*policies, *(Policy() for each in policies if each.prefill == "bf16")):
        for name, values, plan in _parameters(model, policy):
            if plan is None:
                sizes[id(values)] = name, values.nbytes
                continue
            sizes[id(values), plan] = name, plan.estimate(values)
            coded = plan.format != AS_STORED or any(source.coded for source in values.sources())
            if coded or not isinstance(
                model.lazy_module.get_submodule(name.rpartition(".")[0]), nn.Embedding
            ):
                # Decoding codes takes temporaries, each as large as the result.
                upcasting = max(
                    upcasting, values.nbytes / (len(values) if plan.stacked else 1) * (5 if coded else 1.5)
                )
    by_layer: Counter[int | None] = Counter()
    for name, size in sizes.values():
        by_layer[model.roles.layer_of(name)] += size
    return WeightSizes(by_layer, round(upcasting))


def _parameters(model: TransformersModel, policy: Policy) -> Iterator[tuple[str, Any, LoadPlan | None]]:
    plans = _load_plans(model, policy)
    heads = [each.name for each in model.roles.of("head", None) if policy.head in HEAD_ONLY]
    for name, values in model.lazy_module.named_parameters(remove_duplicate=False):
        if name in heads:
            yield from (
                (name, values, plans[name]._replace(format=f)) for f in HEAD_ONLY[policy.head].matrices
            )
        else:
            yield name, values, plans.get(name)


def _load_plans(model: TransformersModel, policy: Policy) -> dict[str, LoadPlan]:
    lazy, matrices = model.lazy_module, {matrix.name: matrix for matrix in model.roles.matrices}
    # A router keeps its stored precision.
    owners = [lazy.get_submodule(each.module) for each in matrices.values() if each.role != "router"]
    rounded = {
        id(values)
        for owner in {*owners, lazy.get_input_embeddings()}
        for name, values in owner.named_parameters(recurse=False)
        if not name.endswith("bias")
    }
    plans = {}
    for name, values in lazy.named_parameters(remove_duplicate=False):
        if isinstance(values, LazyTensor):
            matrix = matrices.get(name)
            stacked = values.ndim == 3 and bool(
                matrix or is_stack(lazy.get_submodule(name.rpartition(".")[0]))
            )
            plans[name] = LoadPlan(stacked, id(values) in rounded)
            if matrix:
                format = model.quant_config.format_of(policy, matrix.role, matrix.layer)
                format = AS_STORED if format in HEAD_ONLY else format
                plans[name] = plans[name]._replace(format=format, transposed=matrix.transposed)
    return plans


def _replace_head(
    linear: Any, stored: LoadedWeight, name: str, device: torch.device, home: torch.device
) -> LoadedWeight:
    """Installs a head-only format. Its input is rounded to bf16, as in the project's own engine."""
    if linear.bias is not None:
        raise InputError(f"head={name} takes no bias, and this model's head has one. Use head=block_fp8.")
    (matrix,) = stored.matrices
    values = matrix.upcast(device).bfloat16().to(home) if matrix.plain is None else matrix.plain
    formats = [
        [
            moved(slab, home)
            for slab in find_format(each).quantize_slabs(values.to(home if each == AS_STORED else device))
        ]
        for each in HEAD_ONLY[name].matrices
    ]

    def forward(x: Tensor) -> Tensor:
        matrices = [DenseMatrix([moved(slab, device) for slab in slabs]) for slabs in formats]
        head = make_head(name, matrices, NotImplemented, torch_ops)  # Only `certified_fp8` has a slack.
        return head(x.flatten(0, -2).bfloat16()).unflatten(0, x.shape[:-1])

    linear.forward = forward
    return LoadedWeight([CompactMatrix(tuple(slabs), torch.cat) for slabs in formats], stored.stored_formats)
