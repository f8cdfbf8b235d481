"""Finds which of a transformers model's weights play which role."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gates.common.errors import InputError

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

    def values(self, model: nn.Module) -> Tensor:
        return model.get_parameter(self.name)


@dataclass(frozen=True)
class Roles:
    layers: str | None
    """The name of the list of decoder layers."""
    matrices: tuple[RoleWeight, ...]
    """The head's too."""
    left_alone: tuple[str, ...]
    """The layers' other matrices, each named once, such as `mlp.gate`."""

    def of(self, role: str, layer: int | None) -> list[RoleWeight]:
        return [matrix for matrix in self.matrices if (matrix.role, matrix.layer) == (role, layer)]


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
    for index, layer in enumerate(layers):
        for name, parameter in layer.named_parameters():
            if parameter.ndim < 2 or name.endswith("bias"):
                continue
            path, _, attribute = name.rpartition(".")
            owner = layer.get_submodule(path)
            transposed = _is_transposed(owner, parameter)
            role = _role(layer, name.removesuffix(".weight"))
            if role is None or transposed is None:
                left_alone[re.sub(r"\d+(?=\.)", "*", name.removesuffix(".weight"))] = None
            else:
                matrices.append(RoleWeight(role, index, names[owner], attribute, transposed))
    return Roles(names[layers], tuple(matrices), tuple(left_alone))


def require_matrices(roles: Roles, role: str, layer: int | None, setting: str, source: str) -> None:
    """`layer` None stands for any."""
    if not any(matrix.role == role and layer in (None, matrix.layer) for matrix in roles.matrices):
        others = f" Its matrices without a role: {', '.join(roles.left_alone)}." if roles.left_alone else ""
        raise InputError(
            f"{setting} would change nothing: no weight of {source} has the role {role}"
            f"{'' if layer is None else f' in layer {layer}'}. Set it to bf16.{others}"
        )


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
