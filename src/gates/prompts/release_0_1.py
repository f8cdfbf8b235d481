"""What release 0.1 made of a record, on which its files of baseline tokens rest."""

from dataclasses import replace
from typing import Any

from gates.common.errors import InputError
from gates.prompts.conversations import role_of
from gates.prompts.keys import SYSTEM_KEYS, key_of, prompt_key, wanted_keys
from gates.prompts.records import read_value, unpacked, with_system
from gates.prompts.request import Request, text_of
from gates.prompts.source import Source
from gates.prompts.values import is_blank


def read_as_in_0_1(record: Any, where: str, source: Source) -> Request | None:
    """Only the prompt's own key and a system prompt, as roles and plain text. None for what it refused."""
    source, system = replace(source, notes=[]), None
    try:
        if isinstance(record, dict):
            record = record["body"] if isinstance(record.get("body"), dict) else record
            name = prompt_key(record, where, source)
            if key_of(name) not in wanted_keys(source):
                return None
            rest = {key_of(key): each for key, each in record.items() if key != name and not is_blank(each)}
            system = next((rest[key] for key in SYSTEM_KEYS if key in rest), None)
            record = unpacked(key_of(name), record[name], where)
        entry = read_value(record, where, source)
        entry = entry if system is None else with_system(entry, system)
    except InputError:
        return None
    if entry.messages is None:
        return entry
    if any(role_of(message) is None or "tool_calls" in message for message in entry.messages):
        return None
    plain = [
        {"role": message["role"].replace("developer", "system"), "content": text_of(message)}
        for message in entry.messages
    ]
    return Request(where, messages=plain)
