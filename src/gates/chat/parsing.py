"""Reads reasoning tags, JSON and tool calls in a model's text. No model's format is built in."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gates.engines.server.chat import ToolCall
from gates.prompts.values import data_of

OPENING = re.compile(r"[<\[◁][\w:|]*(?:think|thought|reason)[\w:|]*[>\]▷]", re.I)
"""A tag that opens the reasoning."""
CLOSING = re.compile(r"[<\[◁](?:/|\|end_)[\w:]*(?:think|thought|reason)[\w:|]*[>\]▷]|<channel\|>", re.I)
NOT_JSON = object()


def json_of(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return NOT_JSON


def fits(value: object, schema: Any) -> bool | None:
    """None for a schema that is not valid, or that refers to another document, which is never fetched."""
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    with suppress(SchemaError, Unresolvable, RecursionError, TypeError):
        validator = validators.validator_for(schema, Draft202012Validator)
        validator.check_schema(schema)
        return bool(validator(schema, registry=Registry()).is_valid(value))
    return None


def calls_in(text: str) -> Iterator[ToolCall]:
    """The well-formed tool calls in a text: JSON with a name and arguments, or `<function=NAME>` tags."""
    end = 0
    for found in re.finditer(r'\{\s*"(name|arguments)"', text):
        with suppress(ValueError, RecursionError):
            call, after = json.JSONDecoder().raw_decode(text, found.start())
            arguments = call.get("arguments", call.get("parameters"))
            if found.start() >= end and "name" in call and arguments is not None:
                end = after  # an argument may look like a call itself
                written = arguments if isinstance(arguments, str) else json.dumps(arguments)
                yield ToolCall(str(call["name"]), written)
    for name, body in re.findall(r"<function=([^<>\s]+)>(.*?)</function>", text, re.S):
        given = re.findall(r"<parameter=([^<>\s]+)>\n?(.*?)\n?</parameter>", body, re.S)
        arguments = {key: data_of(value) for key, value in given}
        yield ToolCall(name, body if body.lstrip().startswith("{") else json.dumps(arguments))
