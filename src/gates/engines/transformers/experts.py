"""Finds a transformers model's experts, and which of them some tokens reach."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gates.engines.protocols import Experts, Tokens
from gates.engines.transformers.roles import Roles
from gates.engines.transformers.session import Phase

_NUMBERED = re.compile(r"(?<=experts\.)(expert_)?\d+(?=\.)")
_ROUTER = re.compile(r"\.(gate|router)(\.layer)?\.weight$")


def find_experts(model: Any, roles: Roles) -> dict[int, Experts]:
    layers = model.get_submodule(roles.layers) if roles.layers else ()
    return {index: found for index, layer in enumerate(layers) if (found := _of_layer(layer))}


def _of_layer(layer: nn.Module) -> Experts:
    stacks: dict[str, Any] = {}
    for name, values in layer.named_parameters():
        owner = layer.get_submodule(name.rpartition(".")[0])
        if _NUMBERED.search(name):
            stacks.setdefault(_NUMBERED.sub("*", name), []).append(values)
        elif _is_stack(owner):
            stacks[name] = values
    if not stacks:
        return {}
    # A router's row belongs to its expert: it decides which other tokens will go there.
    count = len(next(iter(stacks.values())))
    stacks |= {name: values for name, values in layer.named_parameters() if _ROUTER.search(name)}
    return {name: values for name, values in stacks.items() if len(values) == count}


def _is_stack(module: nn.Module) -> bool:
    stacked = any(values.ndim == 3 for values in module.parameters(recurse=False))
    return stacked and "Expert" in type(module).__name__


def reached_experts(
    phase: Phase, roles: Roles, prompts: Tokens, sequences: Tokens, whole_prompts: bool
) -> dict[int, set[int]]:
    """One pass over each sequence alone, since the padding of a batch is routed too.

    Without `whole_prompts`, their tokens do not count: prefill runs other weights. Experts that are not
    told their tokens as transformers' common interface has it count as not reached.
    """
    reached: dict[int, set[int]] = defaultdict(set)
    layers = phase.module.get_submodule(roles.layers) if roles.layers else ()

    def count(layer: int, first: int, length: int, _module: nn.Module, args: Any, kwargs: Any) -> None:
        for chosen in (*args, *kwargs.values()):
            if isinstance(chosen, Tensor) and chosen.ndim == 2 and not chosen.is_floating_point():
                reached[layer].update(chosen[first:].flatten().tolist() if len(chosen) == length else ())

    for prompt, sequence in zip(prompts, sequences, strict=True):
        ids: Sequence[int] = [*prompt, *sequence[:-1]]
        with ExitStack() as stack:
            for index, layer in enumerate(layers):
                # What the last layer makes of a prompt's earlier tokens is never read.
                first = (
                    len(prompt) if not whole_prompts else len(prompt) - 1 if index == len(layers) - 1 else 0
                )
                for module in filter(_is_stack, layer.modules()):
                    hook = partial(count, index, first, len(ids))
                    stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            if sequence:
                phase.run(torch.tensor([ids], device=phase.module.device), None, use_cache=False)
    return reached
