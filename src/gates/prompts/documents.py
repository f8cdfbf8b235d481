"""The values in a JSON or YAML file -> its records."""

from collections.abc import Iterator
from typing import Any

from gates.common.errors import InputError
from gates.prompts.conversations import role_of
from gates.prompts.records import SYSTEM_KEYS, TEXT_KEYS, Bare, is_token_id, key_of, prompt_key, wanted_keys
from gates.prompts.source import MAX_PROMPTS, Source

Records = Iterator[tuple[str, Any]]
"""Each with the words that say where it is."""


def records_of(values: list[tuple[int, Any]], source: Source) -> Records:
    """`values` are the file's top-level values with their lines. Several are a record each."""
    if len(values) != 1:
        return ((source.line(line), value) for line, value in values)
    items = values[0][1]
    if isinstance(items, dict):
        items = _items_of_mapping(items, source)
    elif not isinstance(items, list) or _is_one_prompt(items, source):
        items = [items]
    return ((f"{source.name}, entry {number}", item) for number, item in enumerate(items, 1))


def _is_one_prompt(items: list[Any], source: Source) -> bool:
    if items and all(map(is_token_id, items)):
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


def _items_of_mapping(mapping: dict[str, Any], source: Source) -> list[Any]:
    """One record, or a wrapper around many, such as {"prompts": [...]} or {"data": [...]}."""
    if any(key_of(name) in wanted_keys(source) for name in mapping):
        name = prompt_key(mapping, source.name, source)
    else:
        filled = {name: value for name, value in mapping.items() if isinstance(value, list) and value}
        lists = [name for name, items in filled.items() if all(isinstance(item, dict) for item in items)]
        if len(lists) != 1:
            return [mapping]
        name = lists[0]
    value = mapping[name]
    if isinstance(value, dict) and all(key.isdecimal() for key in value):  # pandas' default orientation
        value = list(value.values())
    elif (
        not isinstance(value, list)
        or any(map(role_of, value))
        or (all(map(is_token_id, value)) and (key_of(name) not in TEXT_KEYS or _is_one_prompt(value, source)))
    ):
        return [mapping]
    shared = {key: mapping[key] for key in mapping if key_of(key) in SYSTEM_KEYS}
    return [shared | (item if isinstance(item, dict) else {name: item}) for item in value]
