"""The keys of a record, and which of them holds its prompt."""

import re
from collections.abc import Iterable
from typing import Any

from gates.common.errors import InputError
from gates.prompts.request import PARAMETERS, REQUEST_OPTIONS
from gates.prompts.source import EmptyConversation, NoPrompt, Source, excerpt
from gates.prompts.values import Bare, is_blank

TEXT_KEYS = ("prompt", "prompts", "text", "texts")
MESSAGE_KEYS = ("messages", "conversations", "conversation")
TOKEN_KEYS = ("input_ids", "token_ids", "prompt_token_ids", "prompt_tokens", "tokens")
PROMPT_KEYS = TEXT_KEYS + MESSAGE_KEYS + TOKEN_KEYS
DATASET_KEYS = ("instruction", "turns")
"""Alpaca's and Dolly's, and MT-Bench's. They count where a record has none of `PROMPT_KEYS`."""

EXPECTED_KEY = "expected"
SYSTEM_KEYS = ("system", "system_prompt")
INPUT_KEYS = ("input", "context")
"""The second half of an `instruction`."""
TEMPLATE_KEYS = ("tools", "functions", "chat_template_kwargs", "reasoning_effort", *REQUEST_OPTIONS)
PARAMETER_KEYS = (*PARAMETERS, "max_completion_tokens", "stop_sequences", "output_config", "thinking")
UNREAD_KEYS = ("image", "images", "chat_template", "truncate_prompt_tokens", "suffix", "previous_response_id")
"""Keys that change the prompt which a server runs, in a way that is not reproduced here."""
TELLING_KEYS = (
    *DATASET_KEYS,
    *INPUT_KEYS,
    *("history", "instructions", "instances", "system_message", "system_instruction"),
    *UNREAD_KEYS,
)
"""Keys that look like a part of the prompt. A note tells the user where one is not used."""


def key_of(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().removesuffix(":").casefold())


def listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(map(excerpt, names[:12])) + (", …" if len(names) > 12 else "")


def wanted_keys(source: Source) -> tuple[str, ...]:
    return PROMPT_KEYS if source.settings.column is None else (key_of(source.settings.column),)


def prompt_names(names: Iterable[str], source: Source) -> list[str]:
    """Those of a table's columns or a record's keys that may hold the prompt."""
    names = list(names)
    found = [name for name in names if key_of(name) in wanted_keys(source)]
    if found or source.settings.column is not None:
        return found
    return [name for name in names if key_of(name) in DATASET_KEYS]


def candidates(record: dict[str, Any], source: Source) -> list[str]:
    column = source.settings.column
    if column is not None:
        return [column] if column in record else prompt_names(record, source)
    return prompt_names((name for name in record if not _is_count(key_of(name), record[name])), source)


def prompt_key(record: dict[str, Any], where: str, source: Source) -> str:
    """The one key of a record that holds its prompt, as the file spells it."""
    names = candidates(record, source)
    if not names:
        wanted = wanted_keys(source)
        missing = "prompt, text, messages, instruction or input_ids" if len(wanted) > 1 else repr(wanted[0])
        unquoted = len(record) == 1 and isinstance(next(iter(record)), Bare)
        advice = " If all of it is the prompt, put it in quotes." if unquoted else ""
        raise NoPrompt(
            f"{where} has no {missing}; it has {listed(record) or 'no keys'}. "
            f"Name the one that holds the prompt with prompts.column=NAME.{advice}"
        )
    filled = [name for name in names if not is_blank(record[name])]
    if not filled:
        error = EmptyConversation if key_of(names[0]) in (*MESSAGE_KEYS, "turns") else NoPrompt
        raise error(f"{where} has an empty {names[0]!r}. Fill it in, or remove the entry.")
    if len(filled) > 1:
        raise InputError(
            f"{where} has more than one possible prompt: {listed(filled)}. "
            f"Choose one, as in prompts.column={filled[0].strip()}."
        )
    return filled[0]


def note_unused(names: Iterable[str], prompt: str, source: Source) -> None:
    for name in names:
        if key_of(name) in UNREAD_KEYS:
            source.leave_out(f"some prompts run without the {name!r} beside them.")
        elif key_of(name) in TELLING_KEYS:
            remedy = f" prompts.column={name} reads that instead." if key_of(name) in DATASET_KEYS else ""
            source.note(f"the prompt is {prompt!r}, and {name!r} beside it is left out.{remedy}")


def _is_count(key: str, value: object) -> bool:
    """Beside a text, `tokens` and `prompt_tokens` often hold its length."""
    return key.endswith("tokens") and not isinstance(value, list) and not str(value).startswith("[")
