"""Finds a transformers model's experts, and those that each token takes."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gates.engines.protocols import ByExpert, Experts
from gates.engines.transformers.loaded import CompactMatrix
from gates.engines.transformers.roles import NUMBERED, Roles, is_stack
from gates.engines.transformers.upcast import UpcastTensor


@dataclass(frozen=True)
class _Matrices:
    """Each is upcast when it is asked for. Two are equal where they read the same weights."""

    matrices: tuple[CompactMatrix, ...]
    device: torch.device = field(compare=False)

    def __len__(self) -> int:
        return len(self.matrices)

    def __getitem__(self, index: int) -> Tensor:
        return self.matrices[index].upcast(self.device)


def find_experts(model: Any, roles: Roles) -> dict[int, Experts]:
    found = {}
    for index, count in roles.experts.items():
        layer = model.get_submodule(f"{roles.layers}.{index}")
        # A router's row belongs to its expert: it decides which other tokens will go there.
        routers = {each.name.removeprefix(f"{roles.layers}.{index}.") for each in roles.of("router", index)}
        stacks: dict[str, list[Tensor]] = {}
        for name, values in layer.named_parameters():
            owner = layer.get_submodule(name.rpartition(".")[0])
            if NUMBERED.search(name) or is_stack(owner) or name in routers or "per_expert" in name:
                stacks.setdefault(NUMBERED.sub("*", name), []).append(values)
        entries = {name: _by_expert(values) for name, values in stacks.items()}
        found[index] = {name: each for name, each in entries.items() if len(each) == count}
    return found


def _by_expert(values: list[Any]) -> ByExpert:
    first = values[0]
    if not isinstance(first, UpcastTensor):
        return values if len(values) > 1 else first
    if len(values) == 1 and not first.use.stacked:  # Biases, or a router.
        return first.upcast()
    return _Matrices(tuple(matrix for each in values for matrix in each.use.matrices), first.device)


def experts_module(layer: nn.Module) -> nn.Module | None:
    """The one that gives the experts' weighted sum, from each token's experts and their weights."""
    found = [module for module in layer.modules() if is_stack(module) and hasattr(module, "is_transposed")]
    return found[0] if len(found) == 1 else None


def record_choices(model: Any, roles: Roles) -> dict[int, Tensor]:
    """Each pass leaves in it, by layer, the [tokens, chosen] ids that the experts were handed."""
    choices: dict[int, Tensor] = {}

    def record(layer: int, _module: nn.Module, args: Any, kwargs: Any) -> None:
        for chosen in (*args, *kwargs.values()):
            if isinstance(chosen, Tensor) and chosen.ndim == 2 and not chosen.is_floating_point():
                choices[layer] = chosen

    for index in roles.experts:
        for module in filter(is_stack, model.get_submodule(f"{roles.layers}.{index}").modules()):
            module.register_forward_pre_hook(partial(record, index), with_kwargs=True)
    return choices
