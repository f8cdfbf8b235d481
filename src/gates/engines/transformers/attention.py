"""A family's own eager attention, a block of queries at a time, so that its memory is linear in the prompt.

The family's function keeps its soft cap, its sinks and its window. Each query's softmax is still over all its
keys at once.
"""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

BLOCK = 512
"""The most queries that attend at once. A pass of no more than these is transformers' own, untouched."""
OURS = "gates_blocks"
_EAGER = "eager_attention_forward"


class _Mask(Tensor):
    """[rows, 1, queries, keys], of which only the queries asked for are ever made."""

    make: Callable[..., Tensor]
    first: int

    def __new__(
        cls, batch_size: int, q_length: int, kv_length: int, q_offset: int = 0, **rest: Any
    ) -> "_Mask":
        shape = (batch_size, 1, q_length, kv_length)
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=rest["dtype"], device=rest["device"])
        rest["allow_is_bidirectional_skip"] = False
        mask.make, mask.first = (
            partial(eager_mask, batch_size=batch_size, kv_length=kv_length, **rest),
            q_offset,
        )
        return mask

    def of_queries(self, start: int = 0, stop: int | None = None) -> Tensor:
        count = len(range(self.shape[2])[start:stop])
        return self.make(q_length=count, q_offset=self.first + start)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """A family that changes its mask gets all of it."""
        if func is torch.ops.aten._to_copy.default and kwargs.get("dtype") in (None, args[0].dtype):
            return args[0]  # for a layer on another GPU, to which `attend` sends each block
        args, kwargs = tree_map_only(cls, cls.of_queries, (args, kwargs or {}))
        return func(*args, **kwargs)


def eager_of(module: Any) -> Any:
    """None for a family that attends outside transformers' attention interface."""
    return getattr(sys.modules[type(module).__module__], _EAGER, None)


def attend(attention: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Over an fp8 cache, if the module was given one. Each operand is [rows, heads, positions, head_dim]."""
    eager, count = eager_of(attention), query.shape[2]
    if (fp8 := getattr(attention, "fp8_cache", None)) is not None:
        query, key, value = fp8.operands(query, key, value)
    if count <= BLOCK:
        with fp8 or nullcontext():
            return eager(attention, query, key, value, *args, **kwargs)

    def block(start: int, each: Tensor) -> Tensor:
        """Of a mask, or of a bias on the scores."""
        if isinstance(each, _Mask):
            return each.of_queries(start, start + BLOCK).to(query.device)
        scores = each.shape[-2:] == (count, key.shape[2])
        return each[..., start : start + BLOCK, :] if scores else each

    outputs = []
    for start in range(0, count, BLOCK):
        others, named = tree_map_only(Tensor, partial(block, start), (args, kwargs))
        with fp8 or nullcontext():
            outputs.append(
                eager(attention, query[:, :, start : start + BLOCK], key, value, *others, **named)[0]
            )
    return torch.cat(outputs, dim=1), None


def attending_with(attention: Any, name: str) -> Any:
    """A copy of the module's config, which names this attention function."""
    config = copy.copy(attention.config)
    config._attn_implementation = name
    return config


@cache
def can_split(module_name: str) -> bool:
    """Not where the family leaves its sparse mask to any attention function that is not its own."""
    family = sys.modules[module_name]
    return hasattr(family, _EAGER) and not re.search(
        r'_attn_implementation (not )?in .*"eager"', inspect.getsource(family)
    )


@contextmanager
def in_blocks(model: Any) -> Iterator[None]:
    configs = (getattr(module, "config", None) for module in model.modules())
    eager: list[Any] = [each for each in configs if getattr(each, "_attn_implementation", None) == "eager"]
    try:
        for config in eager:
            config._attn_implementation = OURS
        yield
    finally:
        for config in eager:
            config._attn_implementation = "eager"


AttentionInterface.register(OURS, attend)
AttentionMaskInterface.register(OURS, _Mask)
