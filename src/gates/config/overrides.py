"""The command line's overrides, checked and put in the form that Hydra takes."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import is_dataclass, replace

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from gates.common.errors import InputError
from gates.config.literal import escape, unescape
from gates.config.schema import check_names, type_of
from gates.settings.run import Settings

_HOLDS_PROMPTS = re.compile(r"\+*prompts(\.texts)?=")


def is_hydras(override: str) -> bool:
    return override.lstrip("+~").startswith(("hydra.", "hydra/"))


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _quoted(text: str) -> str:
    """`text` as an override's value."""
    return "'" + re.sub(r"(\\*)('|$)", lambda hit: hit[1] * 2 + (hit[2] and "\\'"), text) + "'"


def for_hydra(override: str) -> str:
    override = re.sub(r"^policy@baseline=", "baseline=", override)
    if key_of(override) == "hydra.searchpath":
        raise InputError("hydra.searchpath is not supported. Add a folder of configs with --config-dir.")
    if _HOLDS_PROMPTS.match(override):
        override = escape(override)
    parsed = _parse(override)
    override = parsed.input_line or override
    if is_hydras(override):
        return override
    path = parsed.key_or_group.split(".")
    kind = type_of(path)
    is_group = is_dataclass(kind) and len(path) == 1
    if is_group and (parsed.is_delete() or isinstance(parsed.value(), list)):
        raise InputError(f"{override} is not valid. Give one name, or sweep with --multirun {path[0]}=a,b.")
    if not (is_group or parsed.is_sweep_override() or parsed.is_delete()):
        check_names(parsed.value(), path)
    # Hydra wants a `+` before a key that is not there yet, such as a layer's index.
    return f"++{override}" if kind is dict and override[0] not in "+~" else override


def _parse(override: str) -> Override:
    """A path such as `~/données (1).txt` is no value in Hydra's grammar, but can only mean itself."""
    key, equals, value = override.partition("=")
    is_plain = equals and "," not in value and not value.startswith(("'", '"', "[", "{"))
    for form in (override, f"{key}={_quoted(value)}") if is_plain else (override,):
        with suppress(HydraException):
            return OverridesParser.create().parse_overrides([form])[0]
    raise InputError(
        f"Cannot read the argument {override}. Write KEY=VALUE, and put text with commas or brackets "
        "in quotes that the shell passes on, as in \"prompts.texts=['Hello, world!']\"."
    )


def as_typed(override: str) -> str:
    """The reverse of `for_hydra`."""
    return (unescape(override) if _HOLDS_PROMPTS.match(override) else override).removeprefix("++")


def labelled(settings: Settings, overrides: Sequence[str]) -> Settings:
    """Keep a preset's name from standing for something that the overrides made different."""
    keys = {key_of(override) for override in overrides}
    prompts = settings.prompts
    if "prompts.name" not in keys and keys & {"prompts.file", "prompts.texts"}:
        prompts = replace(prompts, name=prompts.file or "command line")
    sides = {}
    for side in ("policy", "baseline"):
        policy = getattr(settings, side)
        changes = [item.removeprefix(f"{side}.") for item in overrides if key_of(item).startswith(f"{side}.")]
        named = f"{side}.name" in keys
        sides[side] = policy if named else replace(policy, name="+".join([policy.name, *changes]))
    return replace(settings, prompts=prompts, **sides)
