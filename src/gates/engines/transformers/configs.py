"""Compares two transformers configs by what they compute, however they are spelled."""

import copy
import math
import re
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

UNLIMITED = 1 << 30
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# What serves training or only the outputs' form, and what other checks compare.
_FREE = re.compile(
    r"drop|init|jitter|loss|^output_|^summary_|^classifier_|^use_cache$|^pretraining_tp$|logits_to_keep"
    r"|kernels$|^cache_implementation$|_token_(id|index)$|^vocab_size$|^tie_word_embeddings$|^n_positions$"
)
# What counts only through the windows and the rope tables.
_RESOLVED = re.compile(r"sliding_window|^max_window_layers$|^layer_types$|^rope_(parameters|theta|scaling)$")
_IN_TABLES = {
    *("type", "rope_type", "rope_theta", "factor", "partial_rotary_factor", "attention_factor", "mscale"),
    *("original_max_position_embeddings", "low_freq_factor", "high_freq_factor", "short_factor"),
    *("long_factor", "beta_fast", "beta_slow", "truncate", "max_position_embeddings", "finetuned"),
}
_SYNONYMS = {"swish": "silu"} | dict.fromkeys(("gelu_new", "gelu_fast"), "gelu_pytorch_tanh")
# Some kinds of scaling change their table with the length.
_LENGTHS = (1, *(1 << power for power in range(4, 22)))
_TOLERANCE = 1e-5


def context_of(config: Any) -> int:
    limits = (getattr(config, key, None) for key in _CONTEXT_KEYS)
    return next((limit for limit in limits if limit and limit > 0), UNLIMITED)


def short_context(config: Any) -> int:
    """The length past which longrope takes its other frequencies."""
    ropes = (rope for rope in _ropes(config).values() if rope.get("rope_type") == "longrope")
    return min((rope.get("original_max_position_embeddings", 0) for rope in ropes), default=UNLIMITED)


def config_differences(first: Any, second: Any) -> Iterator[str]:
    """Each is the config of a text decoder."""
    pairs = zip(layer_configs(first), layer_configs(second), strict=False)
    unlike = {(id(ours), id(theirs)): (ours, theirs) for ours, theirs in pairs}.values()
    return iter(dict.fromkeys(each for pair in unlike for each in _differences(*pair)))


def layer_configs(config: Any) -> list[Any]:
    """Gemma 4's heads differ by layer."""
    return list(config.per_layer_config) if config.is_heterogeneous else [config] * config.num_hidden_layers


def _differences(first: Any, second: Any) -> Iterator[str]:
    ours, theirs = _settings(first), _settings(second)
    for key in ours | theirs:
        if not _equal(ours.get(key), theirs.get(key)):
            yield f"{key} is {ours.get(key)} against {theirs.get(key)}"
    if not _equal(_rope_tables(first), _rope_tables(second)):
        yield f"their rope_theta or rope scaling differs, {_ropes(first)} against {_ropes(second)}"


def _settings(config: Any) -> dict[str, object]:
    """Those that its class declares, with its defaults: no model reads the keys that other tools add."""
    common = {*(field.name for field in fields(PreTrainedConfig)), *_CONTEXT_KEYS}
    settings: dict[str, object] = {"model_type": config.model_type}
    for name in (field.name for field in fields(config)):
        if not (name in common or _FREE.search(name) or _RESOLVED.search(name)):
            settings[name] = _plain(getattr(config, name, None))
    # Models read these two, whether their class declares them or not.
    settings["is_causal"] = getattr(config, "is_causal", True)
    # transformers reads none of these, but vLLM does.
    settings |= {
        key: getattr(config, key, None) for key in ("short_mscale", "long_mscale", "llama_4_scaling")
    }
    if isinstance(heads := getattr(config, "num_attention_heads", None), int) and heads:
        settings["head_dim"] = getattr(config, "head_dim", None) or config.hidden_size // heads
    for layer, kind in enumerate(_layer_kinds(config)):
        settings[f"the attention of layer {layer}"] = kind
    for rope in _ropes(config).values():
        settings |= {f"the rope's {key}": rope[key] for key in rope.keys() - _IN_TABLES if rope[key]}
    return settings


def _plain(value: object) -> object:
    if isinstance(value, PreTrainedConfig):
        return _settings(value) if hasattr(value, "num_hidden_layers") else value.to_diff_dict()
    return _SYNONYMS.get(value, value) if isinstance(value, str) else value


def layer_windows(config: Any) -> list[int | None]:
    """The tokens that each layer sees, where that is fewer than the context."""
    window = getattr(config, "sliding_window", None)
    cuts = isinstance(window, int) and 0 < window < context_of(config)
    return [window if cuts and kind == "sliding_attention" else None for kind in _layer_types(config)]


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers


def _layer_kinds(config: Any) -> Iterator[str]:
    for kind, window in zip(_layer_types(config), layer_windows(config), strict=True):
        yield (
            f"a sliding window of {window}"
            if window
            else "full_attention"
            if kind == "sliding_attention"
            else kind
        )


def _ropes(config: Any) -> dict[str, dict[str, Any]]:
    """By the kind of layer, or under `all`."""
    ropes = getattr(config, "rope_parameters", None) or {}
    by_kind = {kind: rope for kind, rope in ropes.items() if isinstance(rope, dict)}
    if by_kind:
        used = getattr(config, "layer_types", None) or ()
        return {kind: rope for kind, rope in by_kind.items() if kind in used} or by_kind
    return {"all": ropes} if ropes.get("rope_theta") else {}


def _rope_tables(config: Any) -> dict[str, list[object]]:
    tables: dict[str, list[object]] = {}
    for kind, rope in _ropes(config).items():
        single = copy.copy(config)
        # Linear scaling by 1 is plain rope, whose own function lives with each model.
        scaled = rope.get("rope_type") in ROPE_INIT_FUNCTIONS
        rope = dict(rope) if scaled else rope | {"rope_type": "linear", "factor": 1.0}
        single.rope_parameters = rope if kind == "all" else config.rope_parameters | {kind: rope}
        compute, layer_type = ROPE_INIT_FUNCTIONS[rope["rope_type"]], None if kind == "all" else kind
        tables[kind] = [compute(single, seq_len=length, layer_type=layer_type) for length in _LENGTHS]
    return tables


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and torch.allclose(one, other, rtol=_TOLERANCE, atol=0)
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_equal(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=_TOLERANCE)
    return bool(one == other) or not (one or other)
