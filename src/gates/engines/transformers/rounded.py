"""Makes a transformers model round its matrices' inputs and its cache. What cannot be reached is refused."""

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gates.common.errors import InputError
from gates.engines.transformers.roles import Roles
from gates.formats.fp8_cache import Fp8Cache, cache_codes, fp8_softmax
from gates.formats.inputs import UNROUNDED, InputScheme

_PRODUCTS = (F.linear, torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__)
_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
_FP8_ATTENTION = "gates_fp8_cache"


def round_inputs(model: Any, schemes: Mapping[str, Sequence[InputScheme]], source: str) -> None:
    """`schemes` has, by a weight's name, one for all of it or one for each expert."""
    from transformers.pytorch_utils import Conv1D

    owners: dict[str, dict[str, Sequence[InputScheme]]] = {}
    for name, each in schemes.items():
        if set(each) != {UNROUNDED}:
            owner, _, attribute = name.rpartition(".")
            owners.setdefault(owner, {})[attribute] = each
    # In `forward` and not in a hook, so that a breakpoint before the matrix sees the input unrounded.
    for name, weights in owners.items():
        module = model.get_submodule(name)
        if issubclass(type(module), nn.Linear | Conv1D):
            module.forward = partial(_linear, module.forward, weights["weight"][0])
        else:
            held = [(module.get_parameter(attribute), each) for attribute, each in weights.items()]
            module.forward = partial(_products, module.forward, held, f"{name} in {source}")


def _linear(forward: Callable[[Tensor], Tensor], scheme: InputScheme, x: Tensor) -> Tensor:
    return forward(scheme.round(x))


class _RoundedProducts(TorchFunctionMode):
    """Each family has its own loop over the experts. Their products are known by the weight's address."""

    def __init__(self, weights: Sequence[tuple[Tensor, Sequence[InputScheme]]]) -> None:
        super().__init__()
        self._weights, self.missed = weights, set(range(len(weights)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for index, (stack, schemes) in enumerate(self._weights if func in _PRODUCTS else ()):
            offset, one_scheme = args[1].data_ptr() - stack.data_ptr(), len(set(schemes)) == 1
            if 0 <= offset < stack.nbytes and (one_scheme or args[1].ndim == 2):
                expert = 0 if one_scheme else offset // (stack.stride(0) * stack.element_size())
                args = (schemes[expert].round(args[0]), *args[1:])
                self.missed.discard(index)
        return func(*args, **kwargs or {})


def _products(forward: Any, weights: Any, where: str, *args: Any, **kwargs: Any) -> Any:
    with _RoundedProducts(weights) as mode:
        output = forward(*args, **kwargs)
    if mode.missed:
        raise InputError(
            f"The inputs of {where} cannot be rounded, the way transformers multiplies them. "
            "To judge the weights alone, set activations=bf16 on that side."
        )
    return output


@torch.no_grad()
def round_cache(model: Any, roles: Roles, caches: Mapping[int, Fp8Cache], source: str) -> None:
    """The cache stays in fp32. Its scales are fixed, so rounding it at each use gives the same values."""
    from transformers import AttentionInterface

    AttentionInterface.register(_FP8_ATTENTION, attend)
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
        if not hasattr(sys.modules[type(attention).__module__], "eager_attention_forward"):
            raise refusal
        attention.config = copy.copy(attention.config)
        attention.config._attn_implementation = _FP8_ATTENTION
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


def attend(attention: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The module's eager attention, over an fp8 cache if it was given one."""
    eager = sys.modules[type(attention).__module__].eager_attention_forward
    if (fp8 := getattr(attention, "fp8_cache", None)) is None:
        return eager(attention, query, key, value, *args, **kwargs)
    operands = fp8.operands(query, key, value)
    with fp8:
        return eager(attention, *operands, *args, **kwargs)
