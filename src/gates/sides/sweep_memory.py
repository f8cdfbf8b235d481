"""Holds a baseline's work for the next jobs of a sweep, while they run in one process."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_HELD: ContextVar[dict[str, Any] | None] = ContextVar("held", default=None)


@contextmanager
def shared_between_jobs() -> Iterator[None]:
    token = _HELD.set({})
    try:
        yield
    finally:
        _HELD.reset(token)


def sweep_memory(key: str) -> dict[str, Any] | None:
    """Where a job finds or leaves `key`, or None outside a sweep. What another key held is dropped."""
    held = _HELD.get()
    if held and key not in held:
        held.clear()
    return held
