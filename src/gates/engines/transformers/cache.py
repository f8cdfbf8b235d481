"""Joins transformers' caches of single sequences into one of a batch, and takes it apart again.

Keys and values are padded on the left, as transformers' own batched generation has them.
"""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

_ARGUMENTS = ("past_key_values", "cache_params", "cache")  # by model, and by version of transformers
_KEYS_AND_VALUES = ("keys", "values")  # [rows, heads, positions, width]
_STATES = ("conv_states", "recurrent_states")  # index -> [rows, ...]
_KNOWN_LAYERS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


def can_join(cache: Any) -> bool:
    return type(cache).__name__ == "DynamicCache" and all(
        type(layer).__name__ in _KNOWN_LAYERS for layer in cache.layers
    )


def has_positions(cache: Any) -> bool:
    """False for a cache of recurrent states alone."""
    return any(getattr(layer, "keys", None) is not None for layer in cache.layers)


def join(caches: Sequence[Any], lengths: Sequence[int]) -> Any:
    joined = _shell(caches[0], max(lengths))
    for layer, *parts in zip(joined.layers, *(cache.layers for cache in caches), strict=True):
        for name in _KEYS_AND_VALUES:
            if getattr(layer, name, None) is not None:
                tensors = [getattr(part, name) for part in parts]
                longest = max(tensor.shape[2] for tensor in tensors)
                padded = [F.pad(tensor, (0, 0, longest - tensor.shape[2], 0)) for tensor in tensors]
                setattr(layer, name, torch.cat(padded))
        for name in _STATES:
            for index, state in getattr(layer, name, {}).items():
                if state is not None:
                    getattr(layer, name)[index] = torch.cat([getattr(part, name)[index] for part in parts])
    return joined


def row_of(cache: Any, row: int, length: int) -> Any:
    single = _shell(cache, length)
    for layer in single.layers:
        for name in _KEYS_AND_VALUES:
            if (tensor := getattr(layer, name, None)) is not None:
                setattr(layer, name, tensor[row : row + 1, :, -length:].clone())
        for name in _STATES:
            for index, state in getattr(layer, name, {}).items():
                if state is not None:
                    getattr(layer, name)[index] = state[row : row + 1].clone()
    return single


def bytes_read(cache: Any, length: int) -> int:
    """What a step reads for a sequence of this length, from the shapes in the cache of any one sequence."""
    total = 0
    for layer in cache.layers:
        seen = min(length, getattr(layer, "sliding_window", length))
        tensors = (getattr(layer, name, None) for name in _KEYS_AND_VALUES)
        total += sum(seen * tensor[:, :, :1].nbytes for tensor in tensors if tensor is not None)
        states = (state for name in _STATES for state in getattr(layer, name, {}).values())
        total += sum(state.nbytes for state in states if state is not None)
    return total


def _shell(cache: Any, length: int) -> Any:
    """A copy that shares the tensors."""
    shell = copy.copy(cache)
    shell.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in shell.layers:
        vars(layer).update({name: dict(value) for name, value in vars(layer).items() if type(value) is dict})
        if hasattr(layer, "cumulative_length"):
            layer.cumulative_length = length
    return shell


@torch.no_grad()
def probe(module: Any, device: torch.device) -> tuple[str | None, Any]:
    """The argument that takes the cache, and a sample of it. None where rows can't share a cache."""
    accepted = inspect.signature(module.forward).parameters
    argument = next((name for name in _ARGUMENTS if name in accepted), None)
    if argument is None:
        return None, None
    one = torch.ones((1, 1), dtype=torch.int64, device=device)
    output = module(input_ids=one, attention_mask=one, use_cache=True, return_dict=True)
    cache = getattr(output, argument, None)
    if not can_join(cache):
        return None, None
    # Padding shifts a row's positions, unless the model can be told them.
    if has_positions(cache) and "position_ids" not in accepted:
        return None, None
    return argument, cache
