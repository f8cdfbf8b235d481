"""A checkpoint's drafting head (multi-token prediction). It proposes tokens, and the model verifies them."""

import re
from collections.abc import Iterable
from typing import Any

_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_OWN_PREFIX = r"mtp(?:_\w+)?"
_SHARED = re.compile(r"embed_tokens|shared_head\.head|lm_head")
"""Copies of the model's own matrices, which a server does not need."""


def draft_tensors(config: dict[str, Any], tensors: Iterable[str]) -> dict[str, str]:
    """The head's tensors, each with its name less any wrapper's prefix.

    They lie under `mtp`, or in the declared layers that follow the model's last.
    """
    first = _text(config).get("num_hidden_layers")
    layers = [rf"layers\.{first + each}" for each in range(_layer_count(config)) if isinstance(first, int)]
    pattern = re.compile(rf"(?:^|\.)((?:{'|'.join([_OWN_PREFIX, *layers])})\..*)")
    return {name: found[1] for name in tensors if (found := pattern.search(name))}


def draft_modules(config: dict[str, Any], tensors: Iterable[str]) -> frozenset[str]:
    """The modules of a head that the config declares, named so that quantizing them changes no name."""
    names = draft_tensors(config, tensors).values() if _layer_count(config) else ()
    modules = (re.sub(r"(?<=\.experts)\..*", "", name.rpartition(".")[0]) for name in names)
    return frozenset(module for module in modules if not _SHARED.search(module))


def _layer_count(config: dict[str, Any]) -> int:
    counts = (keys.get(key) for keys in (config, _text(config)) for key in _LAYER_COUNTS)
    return max((count for count in counts if type(count) is int and 0 < count < 1000), default=0)


def _text(config: dict[str, Any]) -> dict[str, Any]:
    return config["text_config"] if isinstance(config.get("text_config"), dict) else config
