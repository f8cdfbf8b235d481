"""The dataclasses of `gates.settings` as the config's schema."""

import difflib
from collections.abc import Collection
from dataclasses import is_dataclass
from types import UnionType
from typing import Any, cast, get_args, get_origin, get_type_hints

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from gates.common.errors import InputError
from gates.config.concealing import concealed
from gates.config.files import unescape
from gates.settings.run import Settings
from gates.settings.side import SIDE_KEYS

SECTIONS = tuple(get_type_hints(Settings))


def unknown_name(problem: str, name: object, valid: Collection[str]) -> InputError:
    close = difflib.get_close_matches(str(name), valid, n=1)
    guess = f" Did you mean {close[0]}?" if close else ""
    return InputError(f"{problem}{guess} Choose from: {', '.join(valid)}.")


def type_of(path: list[str]) -> Any:
    """The type of the setting at `path`, and `dict` for what lies inside a mapping with free keys."""
    kind: Any = Settings
    for depth, name in enumerate(path):
        if kind is dict:
            return kind
        key, parent = ".".join(path[: depth + 1]), ".".join(path[:depth])
        if not is_dataclass(kind):
            raise InputError(f"There is no setting {key}. Give {parent} a single value.")
        hints = get_type_hints(kind)
        if name not in hints:
            raise unknown_name(f"There is no setting {key}.", name, list(hints))
        kind = _plain(hints[name])
    return kind


def _plain(hint: Any) -> Any:
    """`dict[str, Any] | None` -> `dict`."""
    if isinstance(hint, UnionType):
        hint = get_args(hint)[0]
    return get_origin(hint) or hint


def check_names(value: object, path: list[str]) -> None:
    kind = type_of(path)
    key = ".".join(path)
    if is_dataclass(kind) and isinstance(value, dict):
        for name, child in value.items():
            check_names(child, [*path, str(name)])
    elif is_dataclass(kind):
        raise InputError(
            f"{key} is a section. Set {key}.NAME, with one of: {', '.join(get_type_hints(kind))}."
        )
    elif kind is list and not isinstance(value, list | None) and not str(value).startswith("${"):
        raise InputError(f"{key} takes a list. Write it in brackets, as in '{key}=[a,b]'.")


def to_settings(config: DictConfig, added: Collection[str] = ()) -> Settings:
    """Check names and types. Whether the values make sense is for `Settings.validate`.

    `added` holds the keys of the overrides. Those at the top that are no settings are the user's labels.
    """
    plain = cast(dict[str, Any], OmegaConf.to_container(config, resolve=False))
    del plain["hydra"]
    if "experiment" in plain:
        raise InputError(
            "The experiment's settings are under `experiment`, where they would change nothing. "
            "Start its file with the line `# @package _global_`."
        )
    labels = {key: plain.pop(key) for key in added if key in plain and key not in SECTIONS}
    if any(isinstance(value, dict) for value in labels.values()):
        check_names(labels, [])
    for section in plain.keys() & {*SIDE_KEYS, "search"}:
        plain[section] = _with_import_paths(plain[section], section)
    check_names(plain, [])
    plain.setdefault("incumbent", {})  # a config that was saved without one
    for side in SIDE_KEYS:
        if side not in plain:
            raise InputError(f"The config has no {side}. Start its defaults list with `- config`.")
        plain[side]["layers"] = _numbered(plain[side].get("layers") or {}, side)
    texts = plain.get("prompts", {}).pop("texts", [])
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise InputError("prompts.texts holds something other than text. Put each prompt in quotes.")
    try:
        schema = OmegaConf.structured(Settings)
        with open_dict(schema):
            schema.update(labels)  # where interpolations look for them
        settings = cast(Settings, OmegaConf.to_object(OmegaConf.merge(schema, plain)))
    except (OmegaConfBaseException, TypeError) as error:
        key = getattr(error, "full_key", None) or "The config"
        raise InputError(f"{key} is not valid: {str(error).splitlines()[0]}") from None
    settings.labels |= {key: vars(settings).pop(key) for key in labels}
    _conceal_in(settings, [])
    settings.prompts.texts = list(map(unescape, texts))
    return settings


def _conceal_in(section: object, path: list[str]) -> None:
    for name, value in vars(section).items():
        if is_dataclass(value):
            _conceal_in(value, [*path, name])
        else:
            setattr(section, name, concealed(value, [*path, name], resolved=True))


def _with_import_paths(value: Any, key: str) -> Any:
    """Hydra's `{_target_: module.Class}` -> `module.Class`, which is that format's name."""
    if isinstance(value, list):
        return [_with_import_paths(each, key) for each in value]
    if not isinstance(value, dict):
        return value
    if "_target_" not in value:
        return {name: _with_import_paths(each, f"{key}.{name}") for name, each in value.items()}
    if len(value) > 1:
        raise InputError(f"{key} gives a format arguments, and it takes none. Set them in a subclass.")
    return value["_target_"]


def _numbered(layers: object, side: str) -> dict[int, dict[str, str]]:
    """YAML gives a layer's index as a number, and a dotted override as text. The later entry wins."""
    problem = InputError(
        f"{side}.layers must map layer indices to roles and formats, but is {layers}. "
        f"Write `layers: {{3: {{down: bf16}}}}` in a file, or the override {side}.layers.3.down=bf16."
    )
    if not isinstance(layers, dict):
        raise problem
    numbered: dict[int, dict[str, str]] = {}
    for index, formats in layers.items():
        if not (str(index).isdecimal() and isinstance(formats, dict)):
            raise problem
        numbered.setdefault(int(index), {}).update(formats)
    return numbered
