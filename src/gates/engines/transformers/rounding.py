"""Makes a transformers model round its matrices' inputs and its cache. What cannot be reached is refused."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from gates.checkpoint.safetensors.vllm_layer import EXPERT
from gates.common.errors import InputError
from gates.engines.rounding import Rounding
from gates.engines.transformers.attention import OURS, attending_with, eager_of
from gates.engines.transformers.base import TransformersModel
from gates.engines.transformers.roles import Roles
from gates.engines.transformers.stored import NO_ROLE
from gates.formats.fp8_cache import Fp8Cache, cache_codes, fp8_softmax
from gates.formats.inputs import UNROUNDED, InputScheme
from gates.settings.policy import Policy

_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)


def input_schemes(model: TransformersModel, policy: Policy, phase: str) -> dict[str, list[InputScheme]]:
    """How each weight's input is rounded, by its name: one scheme for all of it, or one for each expert."""
    rounding, modules = Rounding(policy, model.quant_config), defaultdict(list)
    for module, weight in model.stored_weights.items():
        modules[weight].append(module)
    schemes = {}
    for matrix in model.roles.matrices:
        by_expert: dict[int, InputScheme] = {}
        for module in modules[matrix.name] or [matrix.name]:
            scheme = rounding.inputs(module, matrix.role, matrix.layer, phase)
            expert = int(found[1]) if (found := EXPERT.search(module)) else 0
            if by_expert.setdefault(expert, scheme) != scheme:
                raise InputError(
                    f"{module} in {model.name} has its input rounded otherwise than the rest of its fused "
                    "matrix. Export it with one scheme for all parts."
                )
        schemes[matrix.name] = [by_expert[expert] for expert in sorted(by_expert)]
    # No policy changes a matrix without a role, so it keeps the declared scheme unless all are switched off.
    as_stored = Rounding(Policy(activations=policy.activations), model.quant_config)
    for module, stored in model.quant_config.matrices.items():
        if stored.site == NO_ROLE:
            schemes[model.stored_weights[module]] = [as_stored.inputs(module, *NO_ROLE, phase)]
    return schemes


def round_inputs(model: Any, schemes: Mapping[str, Sequence[InputScheme]]) -> None:
    """Applies the result of `input_schemes` to the modules."""
    for name, each in schemes.items():
        if set(each) == {UNROUNDED}:
            continue
        module = model.get_submodule(name.rpartition(".")[0])
        if isinstance(module, nn.Linear | Conv1D):
            # In `forward` and not in a hook, so that a breakpoint before the matrix sees the input unrounded.
            vars(module)["forward"] = partial(_linear, module.forward, each[0])
        else:
            model.get_parameter(name).use.schemes = each


def _linear(forward: Callable[[Tensor], Tensor], scheme: InputScheme, x: Tensor) -> Tensor:
    return forward(scheme.round(x))


@torch.no_grad()
def round_cache(model: Any, roles: Roles, caches: Mapping[int, Fp8Cache], source: str) -> None:
    """The cache stays in fp32. Its scales are fixed, so rounding it at each use gives the same values."""
    refusal = InputError(
        f"An fp8 cache cannot be reproduced for {source}: it needs attention over plain keys and values, "
        "through transformers' attention interface. To judge it without, set kv_cache=bf16 on that side."
    )
    projections = [matrix for matrix in roles.matrices if matrix.role == "qkv"]
    layers = {model.get_submodule(each.module.rpartition(".")[0]): each.layer for each in projections}
    # Latent attention caches its keys and values before their last projection.
    if not layers or any(hasattr(each, "kv_b_proj") or not hasattr(each, "config") for each in layers):
        raise refusal
    for attention, layer in layers.items():
        assert layer is not None
        if eager_of(attention) is None:
            raise refusal
        attention.config = attending_with(attention, OURS)
        attention.fp8_cache = _Fp8Attention(caches[layer])
    one = torch.ones((1, 1), dtype=torch.int64, device=model.device)
    model(input_ids=one, attention_mask=one, use_cache=False)
    if not all(attention.fp8_cache.ran for attention in layers):
        raise refusal


class _Fp8Attention(TorchFunctionMode):
    """Around a family's own attention function, which keeps its soft cap and its sinks."""

    def __init__(self, cache: Fp8Cache) -> None:
        super().__init__()
        self._cache, self.ran = cache, False

    def operands(self, *parts: Tensor) -> list[Tensor]:
        """Queries, keys and values, each [rows, heads, positions, head_dim]."""
        kv_heads, rounded = parts[1].shape[1], []
        for part, scales in zip(parts, self._cache.scales(kv_heads, parts[1].device), strict=True):
            by_head = scales.repeat_interleave(part.shape[1] // kv_heads)[:, None, None]
            rounded.append(cache_codes(part, by_head).float() * by_head)
        return rounded

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SOFTMAXES:
            self.ran = True
            return fp8_softmax(args[0])
        return func(*args, **kwargs or {})
