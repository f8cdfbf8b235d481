"""JSON and JSON Lines. Both are read as a run of values, so either may go by the other's extension."""

import json
import re
from collections import Counter
from typing import Any

from gates.common.bounded_yaml import MAX_DEPTH, too_deep
from gates.common.errors import InputError
from gates.prompts.documents import Records, records_of
from gates.prompts.source import MAX_PROMPTS, Source, excerpt

_VISIBLE = re.compile(r"\S")
_NESTING = (dict, list)


def read_json(text: str, source: Source) -> Records:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    values: list[tuple[int, Any]] = []
    line, counted, end = 1, 0, 0
    while len(values) <= MAX_PROMPTS and (found := _VISIBLE.search(text, end)):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        if values and "\n" not in text[end : found.start()] and text[end - 1] + found[0] != "}{":
            raise _invalid(source.line(line), "more follows the value", text, found.start())
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            where = f"{source.line(error.lineno)}, column {error.colno}"
            raise _invalid(where, error.msg.removesuffix(" at").lower(), text, error.pos) from None
        except RecursionError:
            raise too_deep(source.line(line)) from None
        except ValueError as error:
            raise InputError(f"{source.line(line)} cannot be read: {error}") from None
        _require_shallow([value], source.line(line), depth=0)
        values.append((line, value))
    return records_of(values, source)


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


def _require_shallow(value: Any, where: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise too_deep(where)
    for child in value.values() if isinstance(value, dict) else value:
        if type(child) in _NESTING:
            _require_shallow(child, where, depth + 1)
