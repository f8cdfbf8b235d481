"""The families that the project's own decoder runs: a file each, named after its `model_type`."""

from importlib import import_module
from pkgutil import iter_modules

from gates.checkpoint.family import Family

FAMILIES: dict[str, Family] = {
    file.name: import_module(f"{__name__}.{file.name}").FAMILY for file in iter_modules(__path__)
}
WRAPPERS = {family.wrapper: name for name, family in FAMILIES.items() if family.wrapper}
"""A multimodal `model_type` -> that of its text decoder, where its config names none."""


def choose_family(candidates: list[str], has_experts: bool) -> str:
    """The family of a GGUF or APR file. Those formats may give a dense family and its mixture one name."""
    unfit = "never" if has_experts else "always"
    return next((name for name in candidates if FAMILIES[name].experts != unfit), candidates[0])
