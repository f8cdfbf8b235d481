"""The families that the project's own decoder runs: a file each, named after its `model_type`."""

from importlib import import_module
from pkgutil import iter_modules

from gates.checkpoint.family import Family

FAMILIES: dict[str, Family] = {
    file.name: import_module(f"{__name__}.{file.name}").FAMILY for file in iter_modules(__path__)
}
WRAPPERS = {family.wrapper: name for name, family in FAMILIES.items() if family.wrapper}
"""A multimodal `model_type` -> that of its text decoder, where its config names none."""
