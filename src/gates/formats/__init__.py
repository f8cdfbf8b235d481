"""Weight formats in plain torch, on any device. These definitions are what the kernels are tested against."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """The names that callers have yet to import from their own files."""
    registry = import_module("gates.formats.registry")
    if name == "FORMATS":
        return {each: registry.find_format(each) for each in registry.BUILT_IN}
    homes = {"Weight": "base", "Dequantized": "bf16"} | {v: k for k, v in registry.BUILT_IN.items()}
    if name not in homes:
        raise AttributeError(name)
    return getattr(import_module(f"gates.formats.{homes[name]}"), name)
