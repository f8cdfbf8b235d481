"""The registry of scorers. A scorer reads a prompt's `expected`, and returns the test of an answer."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from gates.chat.parsing import NOT_JSON, fits, json_of
from gates.engines.server.chat import ToolCall
from gates.prompts import Request
from gates.tasks.answers import Answer

Test = Callable[[Answer], bool]
Scorer = Callable[[Request], Test]

_DIGITS = r"(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?"
_NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?(?:{_DIGITS}|(?<![\w.])\.[0-9]+)(?:[eE][-+]?[0-9]{{1,3}}\b)?")
_PLAIN_DIGITS = str.maketrans("０１２３４５６７８９－−", "0123456789--")
_SHEET_NUMBER = re.compile(
    r"-?[0-9]+([. ][0-9]{3})*,[0-9]+|-?[0-9]+( [0-9]{3})+|\([0-9.,]+\)|[0-9.,]+-|#[A-Z/0]+[!?]|#N/A"
)
"""A decimal comma, a space between thousands, an accountant's negative, or a formula's error."""
_LETTER = r"\b([A-Z])\b(?!['’]\w)"
_ANNOUNCED_LETTER = re.compile(rf"(?:(?i:answer)(?: is)?|boxed)[\s:*$({{\[\"']*(?:(?i:option) )?{_LETTER}")
_LEADING_LETTER = re.compile(r"[\s*(\[]*([A-Za-z])(?:[.):*\]]|[ ]*$)(?!\w)", re.M)
_ARTICLE_OR_PRONOUN = re.compile(r"\bI(?= [a-z])|(?:^|(?<=[.!?] ))A(?= (?!is\b|or\b|and\b)[a-z])", re.M)
_FENCED = re.compile(r"```\w*\n(.*)\n```", re.S)
_SCHEMA_KEYS = {"type", "properties", "required", "items", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}


class Unfit(Exception):
    """An `expected` is not what the scorer takes. The message says what it takes."""


def exact(request: Request) -> Test:
    accepted = _as_list(request.expected)
    if not all(isinstance(each, str | int | float) and _normalised(str(each)) for each in accepted):
        raise Unfit("a text, or a list of accepted texts")
    texts = {_normalised(str(each)) for each in accepted}
    return lambda answer: _normalised(answer.text) in texts


def number(request: Request) -> Test:
    if not _NUMBER.fullmatch(written := _bare_number(request.expected)):
        raise Unfit("a number with a point for decimals, such as 1234.5")
    wanted = _value(written)

    def test(answer: Answer) -> bool:
        found = _NUMBER.findall(answer.text.translate(_PLAIN_DIGITS).replace("{,}", ","))
        if found and wanted != wanted.to_integral_value():  # a file may hold it in fp32
            return math.isclose(_value(found[-1]), wanted, rel_tol=1e-7)
        return bool(found) and _value(found[-1]) == wanted

    return test


def choice(request: Request) -> Test:
    if not (found := re.fullmatch(r"\(?([A-Za-z])[.)]?", str(request.expected).strip())):
        raise Unfit("one letter")
    return lambda answer: _chosen(answer.text) == found[1].upper()


def tool_call(request: Request) -> Test:
    if not (wanted := _expected_calls(request.expected)):
        raise Unfit("a mapping with a tool's name and its arguments, or a list of such")

    def test(answer: Answer) -> bool:
        left = list(answer.calls)
        for name, arguments in sorted(wanted, key=lambda call: call[1] is None):
            match = next((call for call in left if _is_call(call, name, arguments)), None)
            if match is None:
                return False
            left.remove(match)
        return not left

    return test


def json_schema(request: Request) -> Test:
    schema = _structured(request.expected)
    # To a validator, a mapping with no keyword is a schema that anything fits.
    is_schema = isinstance(schema, dict) and _SCHEMA_KEYS & schema.keys() and fits(None, schema) is not None
    if not is_schema or not all(each.startswith("#") for each in _references(schema)):
        raise Unfit("a valid JSON Schema with no $ref to another document. For one value, use its const")
    enforced = "response_format" in request.parameters

    def test(answer: Answer) -> bool:
        fenced = None if enforced else _FENCED.fullmatch(answer.text)
        value = json_of(fenced[1] if fenced else answer.text)
        return value is not NOT_JSON and bool(fits(value, schema))

    return test


SCORERS: dict[str, Scorer] = {each.__name__: each for each in (exact, number, choice, tool_call, json_schema)}


def scorer_for(expected: Any) -> str:
    """The scorer that `auto` takes. A table holds only text, so a text counts as what it spells."""
    value = _structured(expected)
    if isinstance(value, dict) or (isinstance(value, list) and not isinstance(expected, str)):
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            return "exact"
        return "tool_call" if isinstance(value, list) or _expected_calls(value) else "json_schema"
    if _expected_calls(value):
        return "tool_call"
    text = str(expected).strip()
    # What looks like damaged JSON or a spreadsheet's number goes to the scorer that refuses it.
    if re.match(r"""\[?\{\s*["']""", text):
        return "json_schema"
    digits = _bare_number(text)
    if (_NUMBER.fullmatch(digits) or _SHEET_NUMBER.fullmatch(digits)) and not re.match("0[0-9]", digits):
        return "number"
    return "choice" if re.fullmatch("[A-J]", text) else "exact"


def _structured(expected: Any) -> Any:
    """A mapping or a list, where a text spells one in JSON."""
    parsed = json_of(expected) if isinstance(expected, str) else None
    return parsed if isinstance(parsed, dict | list) else expected


def _as_list(expected: Any) -> list[Any]:
    value = _structured(expected)
    spells_texts = isinstance(value, list) and value and all(isinstance(each, str) for each in value)
    return value if spells_texts or isinstance(expected, list) else [expected]


def _normalised(text: str) -> str:
    """Without case, runs of spaces, a last full stop, or quotes and Markdown's marks around it."""
    words = " ".join(unicodedata.normalize("NFKC", text).casefold().replace("’", "'").split())
    marks = " \"'“”‘*`"
    return words.lstrip(marks).rstrip(marks + ".!。") or words


def _bare_number(expected: Any) -> str:
    """In ASCII, and without a sign for a currency or for percent."""
    return " ".join(str(expected).translate(_PLAIN_DIGITS).strip().strip("$€£%").split())


def _value(written: str) -> Decimal:
    return Decimal(re.sub("[,$]", "", written))


def _chosen(text: str) -> str | None:
    """The letter that is announced as the answer, or else the leading one, or else the only one."""
    text = _ARTICLE_OR_PRONOUN.sub("", text)
    if announced := _ANNOUNCED_LETTER.findall(text):
        return str(announced[-1])
    listed = {found[1] for line in text.splitlines() if (found := _LEADING_LETTER.match(line))}
    if len(listed) == 1 and _LEADING_LETTER.match(text):
        return listed.pop().upper()
    letters = set(re.findall(_LETTER, text))
    return letters.pop() if len(letters) == 1 else None


def _expected_calls(expected: Any) -> list[tuple[str, Any]]:
    """Each call's name, and its arguments or None for any. Empty unless `expected` is made of calls."""
    value, calls = _structured(expected), []
    for each in value if isinstance(value, list) else [value]:
        call = each.get("function", each) if isinstance(each, dict) else None
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return []
        arguments = _structured(call.get("arguments"))
        if call.keys() - {"name", "arguments"} or not isinstance(arguments, dict | None):
            return []
        calls.append((call["name"], arguments))
    return calls


def _is_call(call: ToolCall, name: str, arguments: Any) -> bool:
    given = json_of(call.arguments or "{}")
    if call.name != name or not isinstance(given, dict):
        return False
    return arguments is None or _canonical(given) == _canonical(arguments)


def _canonical(value: Any) -> str:
    """JSON in which 1 equals 1.0 and not true, and the order of keys does not count."""
    numbers = json.loads(json.dumps(value), parse_float=lambda text: _whole_if_it_is(float(text)))
    return json.dumps(numbers, sort_keys=True)


def _whole_if_it_is(value: float) -> float:
    return int(value) if value.is_integer() else value


def _references(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        yield from (each for key in ("$ref", "$dynamicRef") if isinstance(each := schema.get(key), str))
    for child in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _references(child)
