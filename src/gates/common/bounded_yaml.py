"""Limits for YAML from users, whose nesting and aliases the usual loaders follow without a bound."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import yaml

from gates.common.errors import InputError

# All are far above real use. Values and characters are counted with each alias written out.
MAX_DEPTH = 32
MAX_VALUES = 1_000_000
MAX_CHARACTERS = 64 * 2**20

_FASTEST = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def require_bounded(text: str | BinaryIO, name: str, max_values: int = MAX_VALUES) -> None:
    """Raises `InputError` past a limit, and `yaml.YAMLError` for what is not YAML. Builds nothing.

    It parses as OmegaConf does. libyaml would place a fault at the end of a file on a line that it lacks.
    """
    for _ in bounded_events(text, name, max_values, yaml.BaseLoader):
        pass


def bounded_events(
    text: str | BinaryIO, name: str, max_values: int = MAX_VALUES, loader: Any = _FASTEST
) -> Iterator[Any]:
    """The parser's events, up to the first that passes a limit."""
    values = characters = 0
    opened: list[tuple[str | None, int, int]] = []
    sizes: dict[str, tuple[int, int] | None] = {}  # of what each anchor names; None until it is closed
    for event in _events(text, name, loader):
        if isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor, (1, 0))  # An unknown alias is for the loader to refuse.
            if size is None:
                raise InputError(
                    f"{_line(name, event.start_mark)} has the alias *{event.anchor} inside what it names. "
                    "Remove it."
                )
            values, characters = values + size[0], characters + size[1]
        elif isinstance(event, yaml.NodeEvent):
            opened.append((event.anchor, values, characters))
            values += 1
            if event.anchor:
                sizes[event.anchor] = None
            if isinstance(event, yaml.ScalarEvent):
                characters += len(event.value)
            elif len(opened) > MAX_DEPTH:
                raise too_deep(_line(name, event.start_mark))
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            if anchor:
                sizes[anchor] = (values - values_before, characters - characters_before)
        if values > max_values or characters > MAX_CHARACTERS:
            limit = f"{max_values:,} values" if values > max_values else f"{MAX_CHARACTERS >> 20} MiB"
            raise InputError(
                f"{name} holds more than the limit of {limit}, counting each alias in full. "
                "Remove the aliases, or make the file smaller."
            )
        yield event


def too_deep(where: str) -> InputError:
    return InputError(f"{where} is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")


def _events(text: str | BinaryIO, name: str, loader: Any) -> Iterator[Any]:
    try:
        yield from yaml.parse(text, Loader=loader)
    except yaml.MarkedYAMLError as error:
        if "nesting" in str(error.problem):  # libyaml's own bound, which it meets while looking ahead
            raise too_deep(_line(name, error.problem_mark)) from None
        raise


def _line(name: str, mark: Any) -> str:
    return f"{name}, line {mark.line + 1}"
