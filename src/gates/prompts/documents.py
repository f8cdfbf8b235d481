"""Finds the records in the values of a JSON or YAML file."""

from collections.abc import Iterable
from typing import Any

from gates.common.errors import InputError
from gates.prompts.conversations import role_of
from gates.prompts.keys import (
    EXPECTED_KEY,
    INPUT_KEYS,
    PARAMETER_KEYS,
    SYSTEM_KEYS,
    TELLING_KEYS,
    TEMPLATE_KEYS,
    TEXT_KEYS,
    candidates,
    key_of,
    prompt_key,
    wanted_keys,
)
from gates.prompts.logs import batch_body, harness_request, nested_requests
from gates.prompts.source import MAX_PROMPTS, Records, Source
from gates.prompts.values import Bare, is_token_id


def records_of(values: list[tuple[int, Any]], source: Source) -> Records:
    """`values` are the file's top-level values with their lines. Several are a record each."""
    if len(values) != 1:
        return ((source.line(line), value) for line, value in values)
    items = values[0][1]
    if isinstance(items, dict):
        items = _items_of_mapping(items, source)
    elif not isinstance(items, list) or is_one_prompt(items, source):
        items = [items]
    return ((f"{source.name}, entry {number}", item) for number, item in enumerate(items, 1))


def is_one_prompt(items: list[Any], source: Source) -> bool:
    """Whether a list is one prompt's token ids or messages, and not a list of records."""
    if items and all(map(is_token_id, items[:MAX_PROMPTS])):
        if isinstance(items[0], Bare) and len(items) > 1:
            raise InputError(
                f"{source.name} lists only numbers, which may be prompts or one prompt's token ids. Put "
                "each prompt in quotes, or the ids in a list of their own, as in `- [1, 2, 3]`."
            )
        return not isinstance(items[0], Bare)
    roles = [role_of(item) for item in items[:MAX_PROMPTS] if source.settings.column is None]
    if len(roles) > 1 and set(roles) == {"user"}:
        raise InputError(
            f"{source.name} lists only user messages, which may be one conversation or a prompt each. Put "
            "each conversation in a list of its own, or set prompts.column=content."
        )
    return any(roles)


def _items_of_mapping(mapping: dict[str, Any], source: Source) -> Iterable[Any]:
    """One record, or a wrapper around many, such as {"prompts": [...]} or {"data": [...]}."""
    name = _key_of_items(mapping, source)
    if name is None:
        return [mapping]
    value = mapping[name]
    rows: Iterable[Any]
    if isinstance(value, dict) and all(key.isdecimal() for key in value):  # pandas' default orientation
        rows = list(value)
    elif (
        not isinstance(value, list)
        or any(map(role_of, start := value[:MAX_PROMPTS]))
        or (key_of(name) == "turns" and source.settings.column is None)
        or (all(map(is_token_id, start)) and (key_of(name) not in TEXT_KEYS or is_one_prompt(value, source)))
    ):
        return [mapping]
    else:
        rows = range(len(value))
    beside = (*SYSTEM_KEYS, *TEMPLATE_KEYS, *PARAMETER_KEYS, *TELLING_KEYS, EXPECTED_KEY)
    shared = [key for key in mapping if key != name and key_of(key) in beside]

    by_row = {*SYSTEM_KEYS, *INPUT_KEYS, *PARAMETER_KEYS, EXPECTED_KEY} - {"stop", "stop_sequences"}

    def cell(key: str, row: Any) -> Any:
        """A key beside the prompts is either a column with a value for each, or one value for all."""
        other = mapping[key]
        if isinstance(other, dict) and isinstance(value, dict) and other.keys() == value.keys():
            return other[row]
        is_column = isinstance(other, list) and isinstance(value, list) and len(other) == len(value)
        if key_of(key) == EXPECTED_KEY and isinstance(other, list) and not is_column:
            raise InputError(f"{source.name} does not have one {key!r} for each of its {name!r}. Correct it.")
        return other[row] if is_column and key_of(key) in by_row else other

    return (
        {key: cell(key, row) for key in shared}
        | (item if isinstance(item := value[row], dict) else {name: item})
        for row in rows
    )


def _key_of_items(mapping: dict[str, Any], source: Source) -> str | None:
    if harness_request(mapping):
        return None
    if any(key_of(name) in wanted_keys(source) for name in mapping) and candidates(mapping, source):
        return prompt_key(mapping, source.name, source)
    filled = {name: value for name, value in mapping.items() if isinstance(value, list) and value}
    lists = [name for name, items in filled.items() if all(isinstance(item, dict) for item in items)]
    lists = [name for name in lists if len(lists) == 1 or key_of(name) not in TEMPLATE_KEYS]
    if len(lists) == 1 and any(_holds_prompt(item, source) for item in filled[lists[0]]):
        return lists[0]
    if candidates(mapping, source):
        return prompt_key(mapping, source.name, source)
    return lists[0] if len(lists) == 1 and not _holds_prompt(mapping, source) else None


def _holds_prompt(record: dict[str, Any], source: Source) -> bool:
    body = batch_body(record, source) or harness_request(record) or record
    return bool(candidates(body, source) or any(nested_requests(record, source)))
