"""The command line's overrides, checked and put in the form that Hydra takes."""

import difflib
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import is_dataclass, replace

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.errors import HydraException

from gates.common.errors import InputError
from gates.common.passwords import masked, replace_credentials
from gates.config.concealing import concealed
from gates.config.files import escape, unescape
from gates.config.schema import SECTIONS, check_names, type_of
from gates.settings.policy import Policy
from gates.settings.run import Settings
from gates.settings.side import SIDE_KEYS

_HOLDS_PROMPTS = re.compile(r"\+*prompts(\.texts)?=")


def is_hydras(override: str) -> bool:
    return override.lstrip("+~").startswith(("hydra.", "hydra/"))


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _quoted(text: str) -> str:
    """`text` as an override's value."""
    return "'" + re.sub(r"(\\*)('|$)", lambda hit: hit[1] * 2 + (hit[2] and "\\'"), text) + "'"


def literal_override(key: str, text: str) -> str:
    """The override that sets `key` to exactly `text`."""
    return f"{key}={_quoted(escape(text))}"


def for_hydra(override: str, groups: Collection[str] = ()) -> str:
    """Check an override, and return it as Hydra must get it. `groups` are the names of the config groups."""
    override = re.sub(r"^policy@baseline=", "baseline=", override)
    if key_of(override) == "hydra.searchpath":
        raise InputError("hydra.searchpath is not supported. Add a folder of configs with --config-dir.")
    if _HOLDS_PROMPTS.match(override):
        override = escape(override)
    parsed = _parse(override)
    override = _concealed(parsed)
    if is_hydras(override):
        return override
    path = parsed.key_or_group.split(".")
    if len(path) == 1 and path[0] not in SECTIONS:
        if path[0].partition("/")[0] in groups:
            return override
        if path[0] == "experiment":
            raise InputError(
                f"{override} needs the file DIR/experiment/NAME.yaml. Add its folder with --config-dir DIR."
            )
        if override.startswith("+") and path[0].isidentifier():
            _require_no_typo(path[0])
            return override
    kind = type_of(path)
    is_group = is_dataclass(kind) and len(path) == 1
    if is_group and (parsed.is_delete() or isinstance(parsed.value(), list)):
        raise InputError(f"{override} is not valid. Give one name, or sweep with --multirun {path[0]}=a,b.")
    if not (is_group or parsed.is_sweep_override() or parsed.is_delete()):
        check_names(parsed.value(), path)
    # Hydra wants a `+` before a key that is not there yet, such as a layer's index.
    return f"++{override}" if kind is dict and override[0] not in "+~" else override


def _require_no_typo(label: str) -> None:
    """Refuse a label that is nearly a setting: `+polcy=nvfp4_all` would make a control run, and promote."""
    if close := difflib.get_close_matches(label.lower(), [*SECTIONS, "experiment"], n=1, cutoff=0.8):
        raise InputError(
            f"There is no setting {label}. Did you mean {close[0]}? "
            f"For a label of that name, write labels.{label}=VALUE."
        )


def _concealed(parsed: Override) -> str:
    """The override, written anew only where it holds a secret."""
    line, path = str(parsed.input_line), parsed.key_or_group.split(".")
    if (
        not re.search(r"=.*[@?#]|api_key_env", line, re.DOTALL)
        or parsed.value_type == ValueType.GLOB_CHOICE_SWEEP
    ):
        return line
    key, is_sweep = line.partition("=")[0], parsed.is_sweep_override()
    values = [_parse(f"_={each}").value() for each in parsed.sweep_string_iterator()] if is_sweep else []
    values = values or [parsed.value()]
    if (hidden := concealed(values, path)) != values:
        line = f"{key}={','.join(map(_written, hidden))}"
    if is_sweep and not _HOLDS_PROMPTS.match(line) and _hides_in_commas(line):
        raise InputError(f"A comma in the password of {key} would split it in two. Write it as %2C.")
    return line


def _hides_in_commas(line: str) -> bool:
    """Whether a sweep's line, read as one text, still has credentials after each value lost its own."""
    return replace_credentials(line, lambda part: part if part.startswith(("***", "${")) else "") != line


def _written(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    if isinstance(value, str):
        return value if re.fullmatch(r"\w+://[\w/:.*@%+-]+", value, re.ASCII) else _quoted(value)
    return "null" if value is None else str(value)


def _parse(override: str) -> Override:
    """Parse an override. A value that Hydra's grammar refuses, such as `~/données (1).txt`, is quoted."""
    key, equals, value = override.partition("=")
    is_plain = equals and "," not in value and not value.startswith(("'", '"', "[", "{"))
    for form in (override, f"{key}={_quoted(value)}") if is_plain else (override,):
        with suppress(HydraException):
            return OverridesParser.create().parse_overrides([form])[0]
    shown = f"{key}=..." if equals and "server" in key else override  # its value may hold a key
    raise InputError(
        f"Cannot read the argument {masked(shown)}. Write KEY=VALUE, and put text with commas or "
        "brackets in quotes that the shell passes on, as in \"prompts.texts=['Hello, world!']\"."
    )


def as_typed(override: str) -> str:
    """The reverse of `for_hydra`."""
    override = unescape(override) if _HOLDS_PROMPTS.match(override) else override
    if key_of(override).endswith("server.url"):
        override = override.replace("\\:", ":")  # a sweep escapes colons, which need none
    return override.removeprefix("++") if key_of(override).partition(".")[0] in SECTIONS else override


def labelled(settings: Settings, overrides: Sequence[str]) -> Settings:
    """Rename the sides and the prompts that overrides changed, so that no preset's name stands for them."""
    keys = {key_of(override) for override in overrides}
    prompts = settings.prompts
    if "prompts.name" not in keys and keys & {"prompts.file", "prompts.texts"}:
        prompts = replace(prompts, name=prompts.file or "command line")
    sides = {}
    for side in SIDE_KEYS if settings.has_incumbent else SIDE_KEYS[:2]:
        policy = getattr(settings, side)
        changes = [item.removeprefix(f"{side}.") for item in overrides if key_of(item).startswith(f"{side}.")]
        named = f"{side}.name" in keys
        name = policy.name or Policy.name
        if policy.remote:  # it runs as it was started, which no preset's name describes
            changes = [each for each in changes if key_of(each) in ("server.model", "server.top_k")]
            name = (policy.server.url or policy.recording or policy.scores) if name == Policy.name else name
        sides[side] = policy if named else replace(policy, name="+".join([name, *changes]))
    return replace(settings, prompts=prompts, **sides)
