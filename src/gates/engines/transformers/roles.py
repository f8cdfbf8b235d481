"""Finds which of a transformers model's weights play which role."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from gates.checkpoint.spec import Site

_IN_ATTENTION = {
    "qkv": {
        *("q_proj", "k_proj", "v_proj", "query", "key", "value", "q_attn", "kv_proj", "Wq", "Wk", "Wv"),
        *("qkv_proj", "qkv", "query_key_value", "c_attn", "Wqkv"),
        *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"),  # Latent attention.
    },
    "attn_out": {"o_proj", "out_proj", "c_proj", "dense", "wo"},
}
_ELSEWHERE = {
    "gate_up": {
        *("gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "input_linear"),
        *("c_fc", "fc1", "fc_in", "dense_h_to_4h"),  # An MLP without a gate.
    },
    "down": {"down_proj", "w2", "output_linear", "c_proj", "fc2", "fc_out", "dense_4h_to_h"},
}
_ROUTER = re.compile(r"(^|\.)(gate|router)(\.(layer|proj|wg|linear))?\.weight$")
NUMBERED = re.compile(r"(?<=experts\.)(expert_)?\d+(?=\.)")
"""In the name of an expert that is a module of its own."""


@dataclass(frozen=True)
class RoleWeight:
    """A matrix, or a stack of one for each expert."""

    role: str
    layer: int | None
    module: str
    attribute: str
    transposed: bool
    """Stored as [in, out]."""

    @property
    def name(self) -> str:
        return f"{self.module}.{self.attribute}"


@dataclass(frozen=True)
class Roles:
    layers: str | None
    """The name of the list of decoder layers."""
    matrices: tuple[RoleWeight, ...]
    """The head's too."""
    left_alone: tuple[str, ...]
    """The layers' other matrices, each named once, such as `mixer.out_proj`."""
    experts: dict[int, int] = field(default_factory=dict)
    """Their number, in each layer that has some."""

    def of(self, role: str, layer: int | None) -> list[RoleWeight]:
        return self.by_site.get((role, layer), [])

    @cached_property
    def by_site(self) -> dict[Site, list[RoleWeight]]:
        found: dict[Site, list[RoleWeight]] = {}
        for matrix in self.matrices:
            found.setdefault((matrix.role, matrix.layer), []).append(matrix)
        return found

    def layer_of(self, name: str) -> int | None:
        """That of a tensor or a module."""
        found = re.match(rf"{re.escape(self.layers)}\.(\d+)\b", name) if self.layers else None
        return int(found[1]) if found else None


def find_roles(model: Any, layer_count: int) -> Roles:
    names = {module: name for name, module in model.named_modules()}
    head = model.get_output_embeddings()
    matrices = [RoleWeight("head", None, names[head], "weight", False)] if isinstance(head, nn.Linear) else []
    lists = [
        module
        for module in model.get_decoder().modules()
        if isinstance(module, nn.ModuleList) and len(module) == layer_count
    ]
    if not lists:
        return Roles(None, tuple(matrices), ())
    layers = max(lists, key=lambda found: sum(parameter.numel() for parameter in found.parameters()))
    left_alone: dict[str, None] = {}
    experts = {index: count for index, layer in enumerate(layers) if (count := _count_experts(layer))}
    for index, layer in enumerate(layers):
        for name, parameter in layer.named_parameters():
            if parameter.ndim < 2 or name.endswith("bias"):
                continue
            path, _, attribute = name.rpartition(".")
            owner = layer.get_submodule(path)
            transposed = _is_transposed(owner, parameter)
            role = _role(layer, name.removesuffix(".weight"))
            if _ROUTER.search(name) and len(parameter) == experts.get(index):
                role, transposed = "router", False
            elif role in _ELSEWHERE and (parameter.ndim == 3 or NUMBERED.search(name)):
                role = f"expert_{role}"
            if role is None or transposed is None:
                left_alone[re.sub(r"\d+(?=\.)", "*", name.removesuffix(".weight"))] = None
            else:
                matrices.append(RoleWeight(role, index, names[owner], attribute, transposed))
    return Roles(names[layers], tuple(matrices), tuple(left_alone), experts)


def is_stack(module: nn.Module) -> bool:
    """Whether it holds all experts of a layer, stacked."""
    stacked = any(values.ndim == 3 for values in module.parameters(recurse=False))
    return stacked and "Expert" in type(module).__name__


def _count_experts(layer: nn.Module) -> int:
    stacks = (len(next(module.parameters())) for module in layer.modules() if is_stack(module))
    numbers = {found[0] for name, _ in layer.named_parameters() if (found := NUMBERED.search(name))}
    return next(stacks, len(numbers))


def _role(layer: nn.Module, name: str) -> str | None:
    *parents, leaf = name.split(".")
    # The innermost parent decides: some models wrap the whole of a layer in an "attention" block.
    parent = type(layer.get_submodule(".".join(parents))).__name__
    table = _IN_ATTENTION if re.search("Attention|Attn|MLA", parent) else _ELSEWHERE
    return next((role for role, leaves in table.items() if leaf in leaves), None)


def _is_transposed(owner: nn.Module, parameter: Tensor) -> bool | None:
    """None where it is not known along which axis the input runs, and so where blocks would lie."""
    from transformers.pytorch_utils import Conv1D

    if isinstance(owner, nn.Linear | Conv1D):
        return isinstance(owner, Conv1D)
    if parameter.ndim != 3:
        return None
    if hasattr(owner, "is_transposed"):
        return bool(owner.is_transposed)
    # Of the experts that do not declare it, `down` takes half of what `gate_up` gives.
    gate_up, down = getattr(owner, "gate_up_proj", None), getattr(owner, "down_proj", None)
    if isinstance(gate_up, Tensor) and isinstance(down, Tensor):
        return gate_up.shape[1] != 2 * down.shape[2]
    return None
