"""Turns a file's records (strings, lists or mappings) into requests."""

import json
import re
from dataclasses import replace
from typing import Any

from gates.common.errors import InputError
from gates.prompts.conversations import read_content, read_conversation, read_tools, role_of
from gates.prompts.keys import (
    INPUT_KEYS,
    MESSAGE_KEYS,
    SYSTEM_KEYS,
    TEMPLATE_KEYS,
    TOKEN_KEYS,
    key_of,
    listed,
    note_unused,
    prompt_key,
)
from gates.prompts.logs import at_column, is_completion, request_in
from gates.prompts.request import REQUEST_OPTIONS, Message, Request, text_of
from gates.prompts.source import MAX_PROMPTS, NoPrompt, Records, Source, excerpt
from gates.prompts.values import Bare, data_of, is_absent, is_blank, is_token_id


def take_requests(records: Records, count: int, source: Source) -> list[Request]:
    """The first `count` requests, or all if there are fewer. No record after the last is looked at.

    A log may hold records with no prompt, which are left out and counted.
    """
    requests: list[Request] = []
    skipped: list[InputError] = []
    is_log = False
    for number, (where, record) in enumerate(records, 1):
        if number > MAX_PROMPTS and skipped:
            raise InputError(
                f"{source.name} holds more than the limit of {MAX_PROMPTS:,} records. Take the first N "
                f"prompts with prompts.limit=N. Some records have none: {skipped[0]}"
            )
        try:
            request, logged = _read_record(record, where, source)
        except NoPrompt as error:
            skipped.append(error.with_traceback(None))
            continue
        requests.append(request)
        is_log |= logged
        if len(requests) == count:
            break
    if skipped and not is_log:
        raise skipped[0]
    if skipped:
        source.note(
            f"{len(skipped):,} of its records hold no prompt of plain text and are left out. "
            f"The first: {skipped[0]}"
        )
    return requests


def _read_record(record: Any, where: str, source: Source) -> tuple[Request, bool]:
    """The request, and whether it was logged: nested in its record, or addressed to a model."""
    if not isinstance(record, dict):
        return _read_value(record, where, source), False
    column = source.settings.column
    if column is not None and (reached := at_column(record, column)):
        body, name = reached
        source = replace(source, settings=replace(source.settings, column=None))
    else:
        body, name = request_in(record, where, source), None
    request = _read_body(body, where, source, name)
    outside = [key for key in record if body is not record and key_of(key) in SYSTEM_KEYS + TEMPLATE_KEYS]
    if outside := [key for key in outside if not is_absent(record[key]) and record[key] != body.get(key)]:
        source.note(f"what stands outside the request is left out: {listed(outside)}.")
    if request.text is not None and is_completion(record):
        request = replace(request, chat=False)
    return request, body is not record or "model" in record


def _read_body(record: dict[str, Any], where: str, source: Source, name: str | None) -> Request:
    """`name` is the key of the prompt, where that is already known."""
    name = name or prompt_key(record, where, source)
    key, value = key_of(name), _unpacked(key_of(name), record[name], where)
    extra = record.get("extra_body")  # OpenAI's client sends its keys beside the others.
    record = extra | record if isinstance(extra, dict) else record
    rest = {key_of(other): each for other, each in record.items() if other != name and not is_absent(each)}
    options = _options(rest, where)
    if key == "instruction" and isinstance(value, str):
        value = _instruction(value, rest, where)
    elif key == "turns":
        value = _first_turn(value, source)
    open_end = bool(options.get("continue_final_message")) or options.get("add_generation_prompt") is False
    request = _read_value(value, where, source, open_end)
    for system in (rest[each] for each in SYSTEM_KEYS if each in rest):
        request = _with_system(request, system)
    note_unused(rest, name, source)
    return replace(
        request, tools=read_tools(rest.get("tools", rest.get("functions")), where), options=options
    )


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


def _read_value(value: Any, where: str, source: Source, open_end: bool = False) -> Request:
    if is_blank(value):
        raise InputError(f"{where} is empty or null. Give it some text, in quotes, or remove it.")
    if isinstance(value, str):
        return Request(where, text=str(value))
    if not isinstance(value, list):
        what = "a mapping" if isinstance(value, dict) else f"the {type(value).__name__} {excerpt(str(value))}"
        raise InputError(
            f"{where} has {what} where a prompt belongs. Put text in quotes, and token ids in a list."
        )
    if all(isinstance(item, dict) for item in value):
        return Request(where, messages=read_conversation(value, where, source, open_end))
    if all(map(is_token_id, value)):
        return Request(where, tokens=[int(item) for item in value])
    raise NoPrompt(
        f"{where} has a list that is neither token ids (whole numbers) nor messages (each with a role and "
        "a content). Give one prompt for each entry."
    )


def _with_system(request: Request, system: object) -> Request:
    if not isinstance(system, str | list) or request.tokens is not None:
        raise InputError(
            f"{request.where} has a system prompt, which must be text and can only go with text or messages. "
            "Correct it, or remove it."
        )
    first, messages = (
        {"role": "system", "content": read_content(system, request.where)},
        request.conversation(),
    )
    if messages[0]["role"] not in ("system", "developer"):
        messages = [first, *messages]
    elif text_of(messages[0]) != text_of(first):
        raise InputError(f"{request.where} has two different system prompts. Remove one.")
    return Request(request.where, messages=messages)


def _options(rest: dict[str, Any], where: str) -> dict[str, Any]:
    """The template's arguments, merged as vLLM merges them."""
    options = data_of(rest.get("chat_template_kwargs")) or {}
    if not isinstance(options, dict):
        raise InputError(
            f"{where} has {excerpt(str(options))} as its chat_template_kwargs. Give a mapping, in JSON."
        )
    options |= {key: data_of(rest[key]) for key in (*REQUEST_OPTIONS, "reasoning_effort") if key in rest}
    if "reasoning_effort" in rest:
        options.setdefault("enable_thinking", rest["reasoning_effort"] != "none")
    return {key: value for key, value in options.items() if value is not None}


def _instruction(instruction: str, rest: dict[str, Any], where: str) -> str | list[Message]:
    """An Alpaca or Dolly record's prompt. The keys that it uses are taken out of `rest`."""
    inputs = [rest.pop(key) for key in INPUT_KEYS if key in rest]
    texts = [
        each if isinstance(each, str) else json.dumps(each, ensure_ascii=False, default=str)
        for each in inputs
    ]
    text, history = "\n\n".join([instruction, *texts]), rest.pop("history", [])
    history = data_of(history) if isinstance(history, str) else history
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise InputError(f"{where} has a history that is no list of [question, answer] pairs. Correct it.")
    said = [*(each for pair in history for each in pair), text]
    turns = [{"role": ("user", "assistant")[index % 2], "content": each} for index, each in enumerate(said)]
    return turns if history else text


def _first_turn(value: Any, source: Source) -> Any:
    """MT-Bench lists only the user's turns, and each later one needs the answer to the one before."""
    turns = data_of(value) if isinstance(value, str) else value
    if not isinstance(turns, list) or not turns or any(map(role_of, turns)):
        return turns if isinstance(turns, list) else value
    first = turns[0].get("content") if isinstance(turns[0], dict) else turns[0]
    if not isinstance(first, str):
        return turns
    if len(turns) > 1:
        source.note(
            "only the first of each record's turns runs: the later ones follow answers that it lacks."
        )
    return first
