"""The copy of a result that may be shared: without the text of `prompts.file`, the answers, or their ids.

It keeps the result's shape, so that every report and `gates merge` can read it. A check needs no code here.
Its strings and its lists of whole numbers are emptied unless their key is listed below, and its sentences
lose whatever they quote.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, cast, get_args, get_origin, get_type_hints

from typing_extensions import is_typeddict

from gates.results.result import Result
from gates.results.search import Search

PRIVATE = "[private]"
NO_TOKEN = -1
COPIED_CHARACTERS = 24
"""A sentence also loses any run of this many characters that is in a prompt or an answer, quoted or not."""

_SECTIONS = {"mode", "config", "date", "commit", "model", "baseline", "candidate", "device", "versions"}
_SECTIONS |= {"rank", "export", "plugin", "incumbent"}
"""The keys at the top of a result under which nothing comes from the prompts."""
_SENTENCES = {"summary", "sentence", "message", "notes", "warnings", "problems", "not_exercised"}
_NAMES = {"name", "label", "allowed", "purpose", "command", "op", "device", "lengths"}
_GUESSABLE_HASHES = ("prompts", "baseline_tokens", "recordings", "tasks")

# Text in quotes, as `quoted` or `repr` writes it, with any ids beside it. An open quote runs to the end.
_QUOTATION = re.compile(
    r"""(?: \[[\d, ]*\]\  )?
    (?: " (?P<double>(?:\\.|[^"])*) "?
      | (?<!\w) (?! (?<=[)\]`>/])'s\  ) b?' (?P<single>(?:\\.|[^']|'(?=\w))*) '?  # but no apostrophe
    ) (?: \ \((?:id\ )?\d+\) )?""",
    re.VERBOSE | re.DOTALL,
)
_SPECIAL_TOKEN = re.compile(r"<[/|｜]?[a-z][a-z_▁]*[|｜]?>")


def public(result: Result) -> Result:
    """The result itself where the prompts did not come from a file."""
    prompts = result["config"].get("prompts")
    if result.get("redacted") or not (isinstance(prompts, dict) and prompts.get("file")):
        return result
    copy = _Redactor(result).result(cast(dict[str, Any], result))
    if error := copy.get("error"):
        if error.pop("traceback", None) is not None:  # an exception's message may hold anything
            error["message"] = f"{error['message'].partition(':')[0]}: {PRIVATE}"
        if PRIVATE in error["message"]:
            error["message"] += " (result.json and a terminal show the whole message.)"
        copy["summary"] = error["message"]
    if trace := copy.get("trace"):  # a tensor's values tell which token went in
        trace["breakpoints"], trace["logits"] = [], None
        if trace["first_difference"]:
            trace["first_difference"] |= {"reference_value": None, "candidate_value": None}
    if hashes := result.get("fingerprints"):
        copy["fingerprints"] = {name: each for name, each in hashes.items() if name not in _GUESSABLE_HASHES}
    return cast(Result, copy | {"redacted": True})


class _Redactor:
    def __init__(self, result: Result) -> None:
        confirmation = result["search"]["confirmation"] if "search" in result else None
        self._traffic = "\n".join(_strings((confirmation or result)["prompts"]))
        self._config = result["config"]
        # An error may quote a setting that the user mistyped. Elsewhere such a word would be a token.
        self._settings = set(_strings(self._config)) if "error" in result else set()

    def result(self, result: dict[str, Any]) -> dict[str, Any]:
        copy = {key: each if key in _SECTIONS else self._value(key, each) for key, each in result.items()}
        if search := result.get("search"):
            copy["search"] = search | {
                "trials": copy["search"]["trials"],
                "confirmation": copy["search"]["confirmation"],
            }
        return copy

    def _value(self, key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._value(name, each) for name, each in value.items() if " " not in name}
        if key in _NAMES:
            return value
        if isinstance(value, list):
            return [self._value(key, each) for each in value if type(each) is not int]
        if isinstance(value, str) and key in _SENTENCES:
            return self._without_copies(_QUOTATION.sub(self._quotation, value))
        if isinstance(value, str):
            return value if (key, value) in _choices() else ""
        return NO_TOKEN if type(value) is int and re.search(r"(^|_)(token|id)$", key) else value

    def _quotation(self, match: re.Match[str]) -> str:
        text = match["double"] or match["single"] or ""
        override = re.match(r"[+~]*(\w+)[\w.]*=", text)  # as a suggested command quotes it for the shell
        is_ours = text in self._settings or (override and override[1] in (*self._config, "hydra"))
        return match[0] if is_ours or _SPECIAL_TOKEN.fullmatch(text) else PRIVATE

    def _without_copies(self, sentence: str) -> str:
        """`sentence` up to the first word at which it starts to copy a prompt or an answer."""
        for word in re.finditer(r"\b\w", sentence):
            run = sentence[word.start() : word.start() + COPIED_CHARACTERS]
            if len(run) == COPIED_CHARACTERS and run in self._traffic:
                return sentence[: word.start()] + PRIVATE
        return sentence


def _strings(value: object) -> Iterator[str]:
    """Every string in a JSON value, keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _strings(each)


@cache
def _choices(hint: Any = Result, key: str = "") -> frozenset[tuple[str, str]]:
    """Each key of the result's types that is a `Literal`, paired with each value that it may have."""
    if get_origin(hint) is Literal:
        return frozenset((key, value) for value in get_args(hint))
    fields = get_type_hints(hint, localns={"Search": Search}) if is_typeddict(hint) else {}
    parts = [*fields.items(), *((key, each) for each in get_args(hint))]
    return frozenset().union(*(_choices(each, name) for name, each in parts))
