"""JSON and JSON Lines. Both are read as a run of values, so either may go by the other's extension."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from gates.common.bounded_yaml import MAX_DEPTH, too_deep
from gates.common.errors import InputError
from gates.prompts.documents import is_one_prompt, records_of
from gates.prompts.source import MAX_PROMPTS, Records, Source, excerpt

_VISIBLE = re.compile(r"\S")
_OPENING, _COMMA = re.compile(r"\s*\[\s*"), re.compile(r"\s*,\s*")
_NESTING = {dict, list}


def read_json(text: str, source: Source) -> Records:
    """A fault is raised only after the records before it."""
    values: list[tuple[int, Any]] = []
    try:
        for value in islice(_values(text, source), MAX_PROMPTS + 1):
            values.append(value)
    except InputError as error:
        whole = 0
        for record in records_of(values, source) if values else _start_of_list(text, source):
            whole += 1
            yield record
        remedy = (
            f" If the file is cut off there, prompts.limit={whole} or less stops before." if whole else ""
        )
        raise InputError(f"{error}{remedy}") from None
    if source.whole or len(values) > 1:  # What one value means depends on whether another follows.
        yield from records_of(values, source)


def _values(text: str, source: Source) -> Iterator[tuple[int, Any]]:
    line, counted, end = 1, 0, 0
    while found := _VISIBLE.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        if end and "\n" not in text[end : found.start()] and text[end - 1] + found[0] != "}{":
            raise _invalid(source.line(line), "more follows the value", text, found.start())
        try:
            value, end = _DECODER.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            where = f"{source.line(error.lineno)}, column {error.colno}"
            raise _invalid(where, error.msg.removesuffix(" at").lower(), text, error.pos) from None
        except RecursionError:
            raise too_deep(source.line(line)) from None
        except ValueError as error:
            raise InputError(f"{source.line(line)} cannot be read: {error}") from None
        _require_shallow([value], source.line(line), depth=0)
        yield line, value


def _start_of_list(text: str, source: Source) -> Records:
    """The whole records of a list that breaks off. A list that is one prompt has none."""
    items: list[Any] = []
    found = _OPENING.match(text)
    with suppress(ValueError, RecursionError, InputError):
        while found and len(items) <= MAX_PROMPTS:
            item, end = _DECODER.raw_decode(text, found.end())
            _require_shallow([item], source.name, depth=1)
            items.append(item)
            found = _COMMA.match(text, end)
    return iter(()) if not items or is_one_prompt(items, source) else records_of([(1, items)], source)


def _invalid(where: str, cause: str, text: str, position: int) -> InputError:
    rest = text[position : position + 100].split("\n")[0]
    place = excerpt(rest) if rest else "the end of the line"
    return InputError(
        f"{where} is not valid JSON: {cause} at {place}. JSON needs straight double quotes, and has no "
        "comments or trailing commas. Correct it, or set prompts.format=txt for a prompt a line."
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {excerpt(repeated)} occurs twice in one object. Give each its own object.")
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _require_shallow(value: Any, where: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise too_deep(where)
    children = value.values() if isinstance(value, dict) else value
    if not _NESTING.isdisjoint(map(type, children)):  # This passes over a long list of ids quickly.
        for child in (each for each in children if type(each) in _NESTING):
            _require_shallow(child, where, depth + 1)
