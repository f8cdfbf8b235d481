"""A tensor's name on disk -> the weight that it belongs to in transformers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gates.checkpoint.safetensors.vllm_layer import EXPERT
from gates.common.errors import InputError

_STACKS = {
    **dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj", "w1", "w3"), "gate_up_proj"),
    **dict.fromkeys(("down_proj", "w2"), "down_proj"),
}


def find_targets(skeleton: Any, names: Iterable[str]) -> dict[str, str]:
    """The parameter or buffer that transformers loads each tensor into. Tensors without one are left out."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    transforms, weights = get_model_conversion_mapping(skeleton), skeleton.state_dict()
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    targets = {}
    for name in names:
        renamed, _ = rename_source_key(name, renamings, converters, skeleton.base_model_prefix, weights)
        if found := next((each for each in (renamed, name) if each in weights), None):
            targets[name] = found
    return targets


def stack_names(module: str, stacks: Mapping[str, str]) -> list[str]:
    """The names under which transformers may take this matrix of all experts, as one tensor."""
    block, _, leaf = EXPERT.split(module)[:3]
    own = [stacks[module], f"{stacks[module]}.weight"] if module in stacks else []
    return own + ([f"{block}.experts.{_STACKS[leaf]}"] if leaf in _STACKS else [])


def stacked(matrices: Mapping[str, Tensor], source: str) -> Tensor:
    """Stacks the matrices of single experts, each with its gate above its up."""
    experts: dict[int, list[Tensor]] = defaultdict(list)
    for module in sorted(matrices):
        experts[int(EXPERT.split(module)[1])].append(matrices[module])
    shapes = {tuple(part.shape for part in parts) for parts in experts.values()}
    widths = {matrix.shape[1] for matrix in matrices.values()}
    if len(shapes) > 1 or len(widths) > 1 or max(experts) >= len(experts):
        raise InputError(
            f"A matrix of {EXPERT.split(min(matrices))[0]}.experts in {source} is missing or misshapen. "
            "Download or export it again."
        )
    joined = (experts[index] for index in range(len(experts)))
    return torch.stack([torch.cat(parts) if len(parts) > 1 else parts[0] for parts in joined])
