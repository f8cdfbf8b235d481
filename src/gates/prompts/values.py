"""The values of a record, whose types depend on the kind of file."""

import json
import math
import re
from contextlib import suppress
from typing import Any

import yaml


class Bare(str):
    """A YAML scalar without quotes. It is text, unless it stands where only a token id or data can."""


def is_blank(value: object) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def is_absent(value: object) -> bool:
    """Blank, or a gap as pandas writes it."""
    return is_blank(value) or value == {} or (isinstance(value, float) and math.isnan(value))


def is_token_id(value: object) -> bool:
    if isinstance(value, float):  # as pandas writes a column with a gap
        return value.is_integer()
    return type(value) is int or (isinstance(value, Bare) and bool(re.fullmatch(r"-?[0-9]{1,18}", value)))


def data_of(value: Any) -> Any:
    """A value that is no prose, with its real types: a cell or a log holds it as JSON, and YAML bare."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        return {"true": True, "false": False}.get(value.casefold(), str(value))
    return _typed(value)


def as_expected(value: Any) -> Any:
    """A right answer as a JSON value. Text stays text, in a list too, since `no` and `007` are answers."""
    if isinstance(value, list):
        return list(map(as_expected, value))
    if isinstance(value, str):
        return str(value)
    return json.loads(json.dumps(_typed(value), default=str))  # Parquet has decimals and dates


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _typed(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if isinstance(value, Bare) and re.fullmatch(r"[\w.+-]+", value):
        with suppress(yaml.YAMLError, ValueError):
            if isinstance(typed := yaml.safe_load(str(value)), int | float):
                return typed
    return str(value) if isinstance(value, Bare) else value
