"""Decides whether a cheaper way to run an LLM may ship."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gates.common import VERSION

if TYPE_CHECKING:
    from gates.api import run
    from gates.common.errors import InputError
    from gates.formats.plugin import Format
    from gates.modes.trace.api import align, engine_side
    from gates.modes.trace.sides import function_side, module_side
    from gates.report import print_trace

__version__ = VERSION
__all__ = [
    "Format",
    "InputError",
    "align",
    "engine_side",
    "function_side",
    "module_side",
    "print_trace",
    "run",
]

_HOMES = {
    "Format": "gates.formats.plugin",
    "InputError": "gates.common.errors",
    "align": "gates.modes.trace.api",
    "engine_side": "gates.modes.trace.api",
    "function_side": "gates.modes.trace.sides",
    "module_side": "gates.modes.trace.sides",
    "print_trace": "gates.report",
    "run": "gates.api",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `gates --help` need not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'gates' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
