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
from gates.engines.transformers.held import Held, Matrix, Recipe, moved
from gates.engines.transformers.roles import is_stack
from gates.engines.transformers.spread import Spread
from gates.engines.transformers.unread import Unread
from gates.engines.transformers.widened import Use, Widened
from gates.formats.registry import AS_STORED, HEAD_ONLY, find_format
from gates.settings.policy import Policy


class Weighted(NamedTuple):
    module: Any
    held: dict[str, Held]
    """By the name of each of its matrices."""


class WeightSizes(NamedTuple):
    by_layer: Counter[int | None]
    """None has what is in no layer."""
    widening: int
    """The most that one matrix takes while it is quantized or multiplied."""


def build_module(model: TransformersModel, policy: Policy, spread: Spread) -> Weighted:
    """Modules of its own. Engines of one model share each matrix that they hold alike."""
    unread = model.unread
    tensors = itertools.chain(unread.parameters(), unread.buffers())
    module, held = copy.deepcopy(unread, {id(tensor): tensor for tensor in tensors}), {}
    recipes = _recipes(model, policy)
    for path, owner in module.named_modules():
        layer = model.roles.layer_of(path)
        device, home = spread.runs_on(layer), spread.home(layer)
        for attribute, values in [*owner.named_buffers(recurse=False, remove_duplicate=False)]:
            setattr(owner, attribute, values.to(device))
        for attribute, values in [*owner.named_parameters(recurse=False, remove_duplicate=False)]:
            if recipe := recipes.get(name := f"{path}.{attribute}".lstrip(".")):
                held[name] = model.hold(values, recipe, device, home)
                if policy.head in HEAD_ONLY and owner is module.get_output_embeddings():
                    held[name] = _replace_head(owner, held[name], policy.head, device, home)
                use = Use(f"{path} in {model.name}", held[name].matrices, recipe.stacked)
                values = Widened(use, values.shape, torch.empty(0, device=device).device)  # with its index
            else:
                values = values.to(device)
            setattr(owner, attribute, nn.Parameter(values, requires_grad=False))
    return Weighted(module, held)


def weight_sizes(model: TransformersModel, policies: Sequence[Policy]) -> WeightSizes:
    """What engines with these policies hold together, known before any matrix is read."""
    sizes: dict[object, tuple[str, int]] = {}
    widening = 0.0
    for policy in (*policies, *(Policy() for each in policies if each.prefill == "bf16")):
        for name, values, recipe in _holdings(model, policy):
            if recipe is None:
                sizes[id(values)] = name, values.nbytes
                continue
            sizes[id(values), recipe] = name, recipe.estimate(values)
            coded = recipe.format != AS_STORED or any(source.coded for source in values.sources())
            if coded or not isinstance(model.unread.get_submodule(name.rpartition(".")[0]), nn.Embedding):
                # Decoding codes takes temporaries, each as large as the result.
                widening = max(
                    widening, values.nbytes / (len(values) if recipe.stacked else 1) * (5 if coded else 1.5)
                )
    by_layer: Counter[int | None] = Counter()
    for name, size in sizes.values():
        by_layer[model.roles.layer_of(name)] += size
    return WeightSizes(by_layer, round(widening))


def _holdings(model: TransformersModel, policy: Policy) -> Iterator[tuple[str, Any, Recipe | None]]:
    recipes = _recipes(model, policy)
    heads = [each.name for each in model.roles.of("head", None) if policy.head in HEAD_ONLY]
    for name, values in model.unread.named_parameters(remove_duplicate=False):
        if name in heads:
            yield from (
                (name, values, recipes[name]._replace(format=f)) for f in HEAD_ONLY[policy.head].matrices
            )
        else:
            yield name, values, recipes.get(name)


def _recipes(model: TransformersModel, policy: Policy) -> dict[str, Recipe]:
    unread, matrices = model.unread, {matrix.name: matrix for matrix in model.roles.matrices}
    # A router keeps its stored precision, as in release 0.1.
    owners = [unread.get_submodule(each.module) for each in matrices.values() if each.role != "router"]
    rounded = {
        id(values)
        for owner in {*owners, unread.get_input_embeddings()}
        for name, values in owner.named_parameters(recurse=False)
        if not name.endswith("bias")
    }
    recipes = {}
    for name, values in unread.named_parameters(remove_duplicate=False):
        if isinstance(values, Unread):
            matrix = matrices.get(name)
            stacked = values.ndim == 3 and bool(
                matrix or is_stack(unread.get_submodule(name.rpartition(".")[0]))
            )
            recipes[name] = Recipe(stacked, id(values) in rounded)
            if matrix:
                format = model.quant_config.format_of(policy, matrix.role, matrix.layer)
                format = AS_STORED if format in HEAD_ONLY else format
                recipes[name] = recipes[name]._replace(format=format, transposed=matrix.transposed)
    return recipes


def _replace_head(linear: Any, stored: Held, name: str, device: torch.device, home: torch.device) -> Held:
    """A head that is more than a matrix. Its input is rounded to bf16, as in the project's own engine."""
    if linear.bias is not None:
        raise InputError(f"head={name} takes no bias, and this model's head has one. Use head=block_fp8.")
    (matrix,) = stored.matrices
    values = matrix.widen(device).bfloat16().to(home) if matrix.plain is None else matrix.plain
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
    return Held([Matrix(tuple(slabs), torch.cat) for slabs in formats], stored.stored_formats)
