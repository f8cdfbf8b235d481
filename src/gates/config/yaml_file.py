"""A config file's YAML, as OmegaConf would parse it, but with no entry lost to another of the same key."""

from pathlib import Path
from typing import Any

import yaml

from gates.common.bounded_yaml import MAX_VALUES, require_bounded
from gates.common.errors import InputError
from gates.config.hydra_adapter import OmegaConfLoader

ALIASED_VALUES = 5_000
"""How many values a file may hold beyond one for each byte. Hydra copies each value many times."""
_MERGE = "tag:yaml.org,2002:merge"


def read_yaml(file: Path) -> object:
    try:
        # From a stream, PyYAML's errors quote no line, which might hold a password.
        with file.open("rb") as stream:
            limit = min(MAX_VALUES, file.stat().st_size + ALIASED_VALUES)
            require_bounded(stream, str(file), limit)
            stream.seek(0)
            return yaml.load(stream, Loader=_Loader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} cannot be read as YAML. Correct it: {error}") from None


class _Loader(OmegaConfLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        inherited: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            value, mark = self.construct_object(value_node, deep=True), key_node.start_mark
            place = f"{mark.name}, line {mark.line + 1},"
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{place} has a list or a mapping as a key. Give a name or a number.")
            if key_node.tag == _MERGE:
                _add(inherited, _inherited(value, place), place)
            else:
                _add(own, {self.construct_object(key_node): value}, place)
        return inherited | own


def _inherited(value: object, place: str) -> dict[Any, Any]:
    """What `<<` brings in. Of several mappings the first wins, as YAML has it."""
    merged: dict[Any, Any] = {}
    for mapping in value if isinstance(value, list) else [value]:
        if not isinstance(mapping, dict):
            raise InputError(f"{place} merges something that is no mapping. Remove its `<<`.")
        merged = mapping | merged
    return merged


def _add(mapping: dict[Any, Any], entries: dict[Any, Any], place: str, parent: str = "") -> None:
    for key, value in entries.items():
        if isinstance(_name(key), int):
            key = next((twin for twin in mapping if _name(twin) == _name(key)), key)
        earlier = mapping.setdefault(key, value)
        if earlier is value:
            continue
        if isinstance(earlier, dict) and isinstance(value, dict):
            mapping[key] = dict(earlier)  # an alias may share it
            _add(mapping[key], value, place, f"{parent}{key}.")
        elif earlier != value:
            raise InputError(f"{place} gives {parent}{key} a second, different value. Keep one of the two.")


def _name(key: object) -> object:
    """`3`, `"3"` and `"03"` name one layer."""
    return int(key) if isinstance(key, str) and key.isdecimal() else key
