"""One record of a file (a string, a list or a mapping) -> one prompt."""

import json
import re
from collections.abc import Iterable
from typing import Any

from gates.common.errors import InputError
from gates.prompts.conversations import read_conversation
from gates.prompts.entry import Entry
from gates.prompts.source import Source, excerpt

TEXT_KEYS = ("prompt", "prompts", "text", "texts")
MESSAGE_KEYS = ("messages", "conversations", "conversation")
TOKEN_KEYS = ("input_ids", "token_ids", "prompt_token_ids", "prompt_tokens", "tokens")
SYSTEM_KEYS = ("system", "system_prompt")
PROMPT_KEYS = TEXT_KEYS + MESSAGE_KEYS + TOKEN_KEYS


class Bare(str):
    """A YAML scalar without quotes. It is text, unless it stands where only a token id can."""


def key_of(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().removesuffix(":").casefold())


def wanted_keys(source: Source) -> tuple[str, ...]:
    return PROMPT_KEYS if source.settings.column is None else (key_of(source.settings.column),)


def listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(map(excerpt, names[:12])) + (", …" if len(names) > 12 else "")


def is_blank(value: object) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def is_token_id(value: object) -> bool:
    if isinstance(value, float):  # as pandas writes a column with a gap
        return value.is_integer()
    return type(value) is int or (isinstance(value, Bare) and bool(re.fullmatch(r"-?[0-9]{1,18}", value)))


def read_record(record: Any, where: str, source: Source) -> Entry:
    if not isinstance(record, dict):
        return _read_value(record, where, source)
    if isinstance(record.get("body"), dict):  # a request in OpenAI's batch format
        record = record["body"]
    name = prompt_key(record, where, source)
    entry = _read_value(_unpacked(key_of(name), record[name], where), where, source)
    others = {key_of(key): value for key, value in record.items() if key != name and not is_blank(value)}
    if "tools" in others and entry.messages:
        source.note("the tools that its conversations declare are left out.")
    system = next((others[key] for key in SYSTEM_KEYS if key in others), None)
    return entry if system is None else _with_system(entry, system)


def prompt_key(record: dict[str, Any], where: str, source: Source) -> str:
    """The one key of a record that holds its prompt, as the file spells it."""
    wanted = wanted_keys(source)
    names = [name for name in record if key_of(name) in wanted]
    if source.settings.column in record:
        names = [source.settings.column]
    elif source.settings.column is None:
        names = [name for name in names if not _is_count(key_of(name), record[name])]
    if not names:
        missing = "prompt, text, messages or input_ids" if len(wanted) > 1 else listed(wanted)
        unquoted = len(record) == 1 and isinstance(next(iter(record)), Bare)
        advice = " If all of it is the prompt, put it in quotes." if unquoted else ""
        raise InputError(
            f"{where} has no {missing}; it has {listed(record) or 'no keys'}. "
            f"Name the one that holds the prompt with prompts.column=NAME.{advice}"
        )
    filled = [name for name in names if not is_blank(record[name])]
    if not filled:
        raise InputError(f"{where} has an empty {excerpt(names[0])}. Fill it in, or remove the entry.")
    if len(filled) > 1:
        raise InputError(
            f"{where} has more than one possible prompt: {listed(filled)}. "
            f"Choose one, as in prompts.column={filled[0].strip()}."
        )
    return filled[0]


def _is_count(key: str, value: object) -> bool:
    """Beside a text, `tokens` and `prompt_tokens` often hold its length."""
    return key.endswith("tokens") and not isinstance(value, list) and not str(value).startswith("[")


def _unpacked(key: str, value: Any, where: str) -> Any:
    """A table's cell holds its messages as JSON, and its ids with commas or spaces between them."""
    if key in TOKEN_KEYS and type(value) is int:
        return [value]
    if key in TOKEN_KEYS and key != "tokens" and isinstance(value, list):  # `tokens` may be words, not ids
        return [Bare(item) if isinstance(item, str) else item for item in value]
    if isinstance(value, str) and key in TOKEN_KEYS:
        return [Bare(word) for word in re.findall(r"[^\s,\[\]]+", value)]
    if isinstance(value, str) and key in MESSAGE_KEYS:
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(
                f"{where} has {excerpt(value)} as its {key}. Give a list of messages, in JSON."
            ) from None
    return value


def _read_value(value: Any, where: str, source: Source) -> Entry:
    if is_blank(value):
        raise InputError(f"{where} is empty or null. Give it some text, in quotes, or remove it.")
    if isinstance(value, str):
        return Entry(where, text=str(value))
    if not isinstance(value, list):
        what = "a mapping" if isinstance(value, dict) else f"the {type(value).__name__} {excerpt(str(value))}"
        raise InputError(
            f"{where} has {what} where a prompt belongs. Put text in quotes, and token ids in a list."
        )
    if all(isinstance(item, dict) for item in value):
        return Entry(where, messages=read_conversation(value, where, source))
    if all(map(is_token_id, value)):
        return Entry(where, tokens=[int(item) for item in value])
    raise InputError(
        f"{where} has a list that is neither token ids (whole numbers) nor messages (each with a role and "
        "a content). Give one prompt for each entry."
    )


def _with_system(entry: Entry, system: object) -> Entry:
    if not isinstance(system, str) or entry.tokens is not None:
        raise InputError(
            f"{entry.where} has a system prompt, which must be text and can only go with text or messages. "
            "Correct it, or remove it."
        )
    messages = entry.messages or [{"role": "user", "content": str(entry.text)}]
    first = {"role": "system", "content": str(system)}
    if messages[0]["role"] == "system" and messages[0] != first:
        raise InputError(f"{entry.where} has two different system prompts. Remove one.")
    return Entry(entry.where, messages=messages if messages[0] == first else [first, *messages])
