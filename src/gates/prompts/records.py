"""Turns a file's records (strings, lists or mappings) into requests."""

import json
import math
import re
from dataclasses import replace
from itertools import accumulate, islice
from typing import Any

from gates.common.errors import InputError
from gates.prompts.conversations import read_content, read_conversation, read_tools, role_of
from gates.prompts.keys import (
    EXPECTED_KEY,
    INPUT_KEYS,
    MESSAGE_KEYS,
    SYSTEM_KEYS,
    TEMPLATE_KEYS,
    TOKEN_KEYS,
    key_of,
    note_unused,
    prompt_key,
)
from gates.prompts.logs import at_column, harness_request, holds_request, is_completion, request_in
from gates.prompts.messages_api import as_chat_request, is_messages_request
from gates.prompts.request import PARAMETERS, REQUEST_OPTIONS, Message, Request, text_of
from gates.prompts.source import (
    MAX_PROMPTS,
    EmptyConversation,
    NoPrompt,
    Records,
    Source,
    Unreadable,
    excerpt,
)
from gates.prompts.values import Bare, as_expected, data_of, is_absent, is_blank, is_token_id


def take_requests(records: Records, count: int, source: Source) -> list[Request]:
    """The first `count` requests, or all if there are fewer. No record after the last is looked at."""
    requests: list[Request] = []
    skipped: list[NoPrompt] = []
    is_log = False
    records = _one_filter(records) if source.settings.column is None else records
    for number, (where, record) in enumerate(records, 1):
        if number > MAX_PROMPTS and skipped:
            raise InputError(
                f"{source.name} holds more than the limit of {MAX_PROMPTS:,} records. Take the first N "
                f"prompts with prompts.limit=N. Some records have none: {skipped[0]}"
            )
        try:
            found, logged = _read_record(record, where, source)
        except NoPrompt as error:
            unknown = type(error) is NoPrompt and holds_request(record)
            skipped.append(Unreadable(str(error)) if unknown else error.with_traceback(None))
            continue
        requests += found
        is_log |= logged
        if len(requests) >= count:
            break
    _report_skipped(skipped, bool(requests), is_log, source)
    return requests[:count]


def _one_filter(records: Records) -> Records:
    """lm-evaluation-harness logs each sample once for each filter. The first filter's are kept."""
    first = None
    for where, record in records:
        if isinstance(record, dict) and "resps" in record and "filter" in record:
            first = first or record["filter"]
            if record["filter"] != first:
                continue
        yield where, record


def _report_skipped(skipped: list[NoPrompt], any_read: bool, is_log: bool, source: Source) -> None:
    """Any file may have empty conversations. Only a log may have other records with no prompt."""
    for error in skipped:
        if not any_read or not (is_log or isinstance(error, EmptyConversation)):
            raise error
    if empty := [error for error in skipped if not isinstance(error, Unreadable)]:
        source.note(f"{len(empty):,} of its records hold no prompt and are left out. The first: {empty[0]}")
    if unread := [error for error in skipped if isinstance(error, Unreadable)]:
        source.leave_out(f"{len(unread):,} of its requests cannot run here. The first: {unread[0]}")


def _read_record(record: Any, where: str, source: Source) -> tuple[list[Request], bool]:
    """Its requests, and whether they were logged: nested in the record, or addressed to a model."""
    if not isinstance(record, dict):
        return [_read_value(record, where, source)], False
    column, name = source.settings.column, None
    if column is None and (body := harness_request(record)):
        return [replace(each, chat=each.text is None) for each in _read_body(body, where, source)], True
    if column is not None and (reached := at_column(record, column)):
        body, name = reached
        source = replace(source, settings=replace(source.settings, column=None))
    else:
        body = request_in(record, where, source)
    requests = _read_body(body, where, source, name)
    outside = [key for key in record if body is not record and key_of(key) in SYSTEM_KEYS + TEMPLATE_KEYS]
    if outside := [key for key in outside if not is_absent(record[key]) and record[key] != body.get(key)]:
        source.note(f"what stands outside the request is left out: {', '.join(map(repr, outside))}.")
    if is_completion(record):
        requests = [replace(each, chat=each.text is None) for each in requests]
    given = [each[key] for each in (record, body) for key in each if key_of(key) == EXPECTED_KEY]
    if len(requests) == 1 and (given := [each for each in given if not is_absent(each)]):
        requests = [replace(requests[0], expected=as_expected(given[0]))]
    return requests, body is not record or "model" in record


def _read_body(record: dict[str, Any], where: str, source: Source, name: str | None = None) -> list[Request]:
    """`name` is the key of the prompt, where that is already known."""
    name = name or prompt_key(record, where, source)
    key, value = key_of(name), _unpacked(key_of(name), record[name], where, source)
    extra = record.get("extra_body")  # OpenAI's client sends its keys beside the others.
    record = extra | record if isinstance(extra, dict) else record
    rest = {key_of(other): each for other, each in record.items() if other != name and not is_absent(each)}
    if key == "messages" and isinstance(value, list) and is_messages_request(value, rest):
        value, rest = as_chat_request(value, rest)
    options = _options(rest, where)
    values = [value]
    if key == "instruction" and isinstance(value, str):
        values = [_instruction(value, rest, where)]
    elif key == "turns":
        values = _turns(value, source)
    elif key == "prompt" and "model" in rest and _is_batch(value):
        values = value
    open_end = bool(options.get("continue_final_message")) or options.get("add_generation_prompt") is False
    requests = [_read_value(each, where, source, open_end) for each in values]
    for system in (rest[each] for each in SYSTEM_KEYS if each in rest):
        requests = [_with_system(each, system, source) for each in requests]
    note_unused(rest, name, source)
    tools = read_tools(rest.get("tools", rest.get("functions")), where)
    parameters = _parameters(rest, source)
    return [replace(each, tools=tools, options=options, parameters=parameters) for each in requests]


def _is_batch(value: Any) -> bool:
    """Whether it is several prompts, as /v1/completions takes them."""
    return isinstance(value, list) and {type(item) for item in value} in ({str}, {list})


def _unpacked(key: str, value: Any, where: str, source: Source) -> Any:
    """A table's cell holds its messages as JSON, and its ids with commas or spaces between them."""
    if isinstance(value, str) and key in TOKEN_KEYS:
        words = islice(re.finditer(r"[^\s,\[\]]+", value), source.context + 1)
        value = [Bare(word[0]) for word in words]
    elif isinstance(value, str) and key in MESSAGE_KEYS:
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(
                f"{where} has {excerpt(value)} as its {key}. Give a list of messages, in JSON."
            ) from None
        if value == []:
            raise EmptyConversation(f"{where} has an empty {key!r}. Fill it in, or remove the entry.")
    if not isinstance(value, list):
        return [value] if key in TOKEN_KEYS and type(value) is int else value
    source.require_short(len(value), where)
    if key in TOKEN_KEYS and key != "tokens":  # `tokens` may be words, not ids
        return [Bare(item) if isinstance(item, str) else item for item in value]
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
    source.require_short(len(value), where)
    if all(isinstance(item, dict) for item in value):
        return Request(where, messages=read_conversation(value, where, source, open_end))
    if all(map(is_token_id, value)):
        return Request(where, tokens=[int(item) for item in value])
    raise Unreadable(
        f"{where} has a list that is neither token ids (whole numbers) nor messages (each with a role and "
        "a content). Give one prompt for each entry."
    )


def _with_system(request: Request, system: object, source: Source) -> Request:
    if not isinstance(system, str | list) or request.tokens is not None:
        raise InputError(
            f"{request.where} has a system prompt, which must be text and can only go with text or messages. "
            "Correct it, or remove it."
        )
    first = {"role": "system", "content": read_content(system, request.where, source)}
    messages = request.conversation()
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


def _turns(value: Any, source: Source) -> list[Any]:
    """A prompt for each of MT-Bench's turns. It lists no answers, so a turn follows the earlier questions."""
    turns = data_of(value) if isinstance(value, str) else value
    if not isinstance(turns, list) or not turns or any(map(role_of, turns)):
        return [turns if isinstance(turns, list) else value]
    texts: list[Any] = [turn.get("content") if isinstance(turn, dict) else turn for turn in turns]
    if not all(isinstance(text, str) for text in texts):
        return [turns]
    if len(texts) > 1:
        source.note("each later turn is a prompt too, after the earlier turns but without their answers.")
    return list(accumulate(texts, "{}\n\n{}".format))


def _parameters(rest: dict[str, Any], source: Source) -> dict[str, Any]:
    given = {key: rest[key] for key in PARAMETERS if key in rest}
    if "max_completion_tokens" in rest:
        given["max_tokens"] = rest["max_completion_tokens"]
    parameters = {}
    for key, written in given.items():
        value = data_of(written)
        if key == "stop" and isinstance(written, str) and not isinstance(value, list):
            value = [str(written)]
        elif isinstance(value, float) and value.is_integer():  # as pandas writes a column with a gap
            value = int(value)
        if type(value) in PARAMETERS[key] and value not in (math.inf, -math.inf):
            parameters[key] = value
        else:
            source.note(f"a {key!r} whose type no server would take is left out.")
    return parameters
