"""Takes each URL's password out of what is read, before Hydra can save or print it."""

import re
from collections.abc import Sequence
from typing import Any

from gates.common.errors import InputError
from gates.common.passwords import IN_URL, STARS, concealed

_FROM_ENVIRONMENT = re.compile(r"\$\{oc\.env:\w+\}")
_NO_SCHEME = re.compile(r"(?!.*(://|\$\{)).*@")


def conceal_given(value: Any, path: Sequence[str]) -> Any:
    """`value` as an override or a file gives it for `path`, with its interpolations still to come."""
    return _conceal(value, path, resolved=False)


def conceal_resolved(value: Any, path: Sequence[str] = ()) -> Any:
    """Likewise for what interpolations have brought in."""
    return _conceal(value, path, resolved=True)


def _conceal(value: Any, path: Sequence[str], resolved: bool) -> Any:
    if isinstance(value, dict):
        return {key: _conceal(each, [*path, *str(key).split(".")], resolved) for key, each in value.items()}
    if isinstance(value, list):
        return [_conceal(each, path, resolved) for each in value]
    if not isinstance(value, str) or _is_used_as_given(path):
        return value
    key = ".".join(path)
    if key.endswith("server.url") and _NO_SCHEME.match(value):
        raise InputError(f"{key} has no scheme. Start it with http:// or https://.")
    if resolved:
        return concealed(value)
    return IN_URL.sub(lambda match: _conceal_one(match, key), value)


def _conceal_one(match: re.Match[str], key: str) -> str:
    password = match[2]
    if _FROM_ENVIRONMENT.fullmatch(password):
        return match[0]
    remedy = "Write the password there, or ${oc.env:NAME} to take it from the environment."
    if STARS.fullmatch(password):
        raise InputError(f"{key} has {password} for its password, which gates never prints. {remedy}")
    if "${" in password:
        raise InputError(f"{key} builds its password from other text, which would be recorded. {remedy}")
    return concealed(f"{match[0]}@").removesuffix("@")


def _is_used_as_given(path: Sequence[str]) -> bool:
    """Prompts, and what Hydra hands to a launcher, such as a proxy's URL. Nothing would put those back."""
    return "prompts" in path[:1] or "texts" in path or ("hydra" in path[:1] and "sweeper" not in path)
