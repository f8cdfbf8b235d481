"""Finds the request that is nested in a log's record."""

import re
from collections.abc import Iterator
from typing import Any

from gates.common.errors import InputError
from gates.prompts.keys import MESSAGE_KEYS, TOKEN_KEYS, candidates, key_of, listed
from gates.prompts.source import Source
from gates.prompts.values import data_of, is_blank

MAX_LEVELS = 6

_REPLY = re.compile(r"resp|reply|output|result|choices|usage|error")


def request_in(record: dict[str, Any], where: str, source: Source) -> dict[str, Any]:
    """The record itself, if it holds the prompt or nothing inside it does."""
    if body := batch_body(record, source):
        return body
    found = dict(nested_requests(record, source))
    if own := [name for name in candidates(record, source) if _may_be_prompt(name, record[name])]:
        if found and source.settings.column is None:
            source.note(
                f"the prompt is {own[0]!r}. prompts.column={next(iter(found))} reads that request instead."
            )
        return record
    requests = list(found.values())
    if any(request != requests[0] for request in requests):
        raise InputError(
            f"{where} has more than one possible request: {listed(found)}. "
            f"Choose one, as in prompts.column={next(iter(found))}."
        )
    return requests[0] if requests else record


def batch_body(record: dict[str, Any], source: Source) -> dict[str, Any] | None:
    """The request of a record in OpenAI's batch format."""
    body = record.get("body")
    return body if isinstance(body, dict) and candidates(body, source) else None


def at_column(record: dict[str, Any], column: str) -> tuple[dict[str, Any], str | None] | None:
    """What a column such as `request` or `request.query` leads to: a request, and the key to read in it."""
    request, steps = record, [column] if column in record else column.split(".")
    for number, step in enumerate(steps, 1):
        name = next((name for name in request if key_of(name) == key_of(step)), None)
        if name is None:
            return None
        inner = _mapping(request[name])
        if number == len(steps):
            if inner is not None and (isinstance(request[name], dict) or _is_request(inner)):
                return inner, None
            return (request, name) if request is not record else None
        if inner is None:
            return None
        request = inner
    return None


def nested_requests(
    record: dict[str, Any], source: Source, path: tuple[str, ...] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The mappings inside a record that hold a prompt, each after its dotted path."""
    for name, value in record.items():
        if len(path) < MAX_LEVELS and not _REPLY.search(key_of(name)) and (inner := _mapping(value)):
            if _is_request(inner) if source.settings.column is None else candidates(inner, source):
                yield ".".join([*path, name]), inner
            else:
                yield from nested_requests(inner, source, (*path, name))


def is_completion(record: dict[str, Any]) -> bool:
    """Whether it went to the endpoint that applies no chat template."""
    return _is_addressed_to(record, "v1/completions")


def holds_request(record: Any, levels: int = MAX_LEVELS) -> bool:
    """Whether a record with no prompt asks a model for text in another form, as /v1/responses does."""
    if not levels or (mapping := _mapping(record)) is None or _is_addressed_to(mapping, "embeddings"):
        return False
    if "contents" in mapping or ("model" in mapping and "input" in mapping):
        return True
    return any(holds_request(value, levels - 1) for key, value in mapping.items() if not _REPLY.search(key))


def harness_request(record: dict[str, Any]) -> dict[str, Any] | None:
    """What the model was given, if the record is a sample that lm-evaluation-harness logged.

    A text is final: it holds the few-shot examples, and any chat template. The requests of a multiple choice
    share their context, or differ in a word, so the first stands for all.
    """
    if "resps" not in record or not record.get("arguments"):
        return None
    context, *rest = _items(_items(record["arguments"])[0]) or [None]
    if any(isinstance(each, dict) and each.keys() & {"visual", "audio"} for each in rest):
        return {"prompt": context, "images": True}
    if isinstance(context, list):  # For a chat endpoint: the messages, or their JSON as the only item.
        return {"messages": context[0] if len(context) == 1 and isinstance(context[0], str) else context}
    # Without a context, the whole text is scored as the continuation.
    return {"prompt": rest[0] if context == "" and rest and isinstance(rest[0], str) else context}


def _items(value: Any) -> list[Any]:
    """The harness writes a list as it is, or as a mapping with numbered keys."""
    if isinstance(value, dict):
        return [value[key] for key in sorted(value, key=lambda key: (len(key), key))]
    return value if isinstance(value, list) else [value]


def _is_addressed_to(record: dict[str, Any], endpoint: str) -> bool:
    urls = (record.get(key) for key in ("url", "path", "endpoint"))
    return any(isinstance(url, str) and url.rstrip("/").endswith(endpoint) for url in urls)


def _mapping(value: Any) -> dict[str, Any] | None:
    """The value as a mapping, if it is one or a mapping's JSON, as a logged body often is."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = data_of(value)
    return value if isinstance(value, dict) else None


def _may_be_prompt(name: str, value: object) -> bool:
    """Whether the value can be a prompt. In a log, `conversation` is often an id and `turns` a count."""
    if isinstance(value, str) and key_of(name) in (*MESSAGE_KEYS, "turns"):
        return value.lstrip().startswith("[")
    return isinstance(value, str | list) and not is_blank(value)


def _is_request(mapping: dict[str, Any]) -> bool:
    """Whether it has a request's keys. `text` and `tokens` do not count, as replies have them too."""
    keys = {key_of(name): value for name, value in mapping.items() if not is_blank(value)}
    lists = (*MESSAGE_KEYS, *(key for key in TOKEN_KEYS if key.endswith("ids")))
    return isinstance(keys.get("prompt"), str | list) or any(isinstance(keys.get(key), list) for key in lists)
