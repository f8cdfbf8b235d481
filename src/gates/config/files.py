"""How Hydra reads the shipped config files and the user's."""

import os
import re
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from gates.common.bounded_yaml import MAX_VALUES, require_bounded
from gates.common.errors import InputError
from gates.config.concealing import concealed
from gates.config.hydra_adapter import OmegaConfLoader
from gates.settings.side import SIDE_KEYS

SUFFIXES = (".yaml", ".yml")
LABELLED_GROUPS = (*SIDE_KEYS, "model", "prompts")
GROUPS = (*LABELLED_GROUPS, "", "gate", "experiment", "hydra/launcher")
ALIASED_VALUES = 5_000
"""How many values a file may hold beyond one for each byte. Hydra copies each value many times."""
_MERGE = "tag:yaml.org,2002:merge"


def shipped_folder() -> Path:
    """The folder conf/, which is inside the package in a wheel, and at the top of a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / "conf" if (package / "conf").is_dir() else package.parent.parent / "conf"


def check_folders(folders: list[Path]) -> None:
    """Refuse two files with one name, of which Hydra would take the first and say nothing."""
    taken: dict[Path, Path] = {}
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"--config-dir {folder} is not a folder. Give the one that holds policy/.")
        found = (file for group in GROUPS for end in SUFFIXES for file in (folder / group).glob(f"*{end}"))
        files = {file.relative_to(folder).with_suffix(""): file for file in found}
        if name := min(files.keys() & taken.keys(), default=None):
            raise InputError(f"{files[name]} has the same name as {taken[name]}. Rename it.")
        taken |= files


class ConfigFolder(ConfigSource):
    """Hydra's file source, with these changes.

    The group `baseline` is the group `policy` under another name. A file is labelled by its own name,
    may end in `.yml`, and may be given by its path. Its prompts are literal text.
    """

    @staticmethod
    def scheme() -> str:
        return "gates"

    def available(self) -> bool:
        return Path(self.path).is_dir()

    def is_group(self, config_path: str) -> bool:
        return self._locate(config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return bool(self._files(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        file, *twins = self._files(config_path)
        if twins:
            raise InputError(f"{twins[0]} has the same name as {file}. Rename or remove one of them.")
        content = read_yaml(file)
        if not isinstance(content, dict):
            raise InputError(f"{file} holds no settings. Write them as lines of `key: value`.")
        header = self._get_header_dict(file.read_text("utf-8-sig", errors="replace"))
        group = config_path.partition("/")[0] if "/" in config_path else ""
        if group in LABELLED_GROUPS and header["package"] is None:
            content.setdefault("name", file.stem)
        package = (header["package"] or group).split(".")
        content = concealed(content, [part for part in package if part not in ("", "_global_")])
        config = OmegaConf.create(cast(dict, escape_prompts(content)))
        return ConfigResult(provider=self.provider, path=self.full_path(), config=config, header=header)

    def _locate(self, config_path: str) -> Path:
        group, _, rest = config_path.partition("/")
        return Path(self.path, "policy" if group in SIDE_KEYS else group, rest)

    def _files(self, config_path: str) -> list[Path]:
        group, _, name = config_path.partition("/")
        if group in LABELLED_GROUPS and name.endswith(SUFFIXES) and os.path.isfile(name):  # noqa: PTH113
            return [Path(name)]
        path = self._locate(config_path)
        names = [path] if path.suffix in SUFFIXES else [Path(f"{path}{suffix}") for suffix in SUFFIXES]
        return [name for name in names if os.path.isfile(name)]  # noqa: PTH113 (a long name must not raise)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = set()
        for entry in self._locate(config_path).iterdir():
            if entry.name.startswith("."):
                continue
            if entry.is_dir() and results_filter != ObjectType.CONFIG:
                names.add(entry.name)
            elif entry.suffix in SUFFIXES and results_filter != ObjectType.GROUP:
                names.add(entry.stem)
        return sorted(names)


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


def escape(text: str) -> str:
    # Backslashes are special only right before `${`, where each pair stands for one.
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def unescape(text: str) -> str:
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)


def escape_prompts(node: object) -> object:
    """A file's content with every `texts` in it escaped."""
    if not isinstance(node, dict):
        return node
    escaped = {key: escape_prompts(value) for key, value in node.items()}
    if isinstance(texts := node.get("texts"), list):
        escaped["texts"] = [escape(text) if isinstance(text, str) else text for text in texts]
    return escaped
