"""Takes credentials out of the config as it is read, before Hydra can save or print them."""

import os
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from gates.common.errors import InputError
from gates.common.passwords import IN_URL, STARS, replace_credentials, stars_for

_FROM_ENVIRONMENT = re.compile(r"\$\{oc\.env:\w+\}")
_KEY_IN_QUERY = re.compile(
    r"([?&][\w-]*(?:key|token|secret|sig|auth|pass)[\w-]*=)(?!\$\{)[^&\s}]+", re.IGNORECASE
)


def concealed(value: Any, path: Sequence[str], resolved: bool = False) -> Any:
    """The value of the setting at `path`, with stars for its secrets.

    Each value comes here twice: as an override or a file gives it, and with its interpolations `resolved`.
    """
    if isinstance(value, dict):
        return {key: concealed(each, [*path, *str(key).split(".")], resolved) for key, each in value.items()}
    if isinstance(value, list):
        return [concealed(each, path, resolved) for each in value]
    key = ".".join(path)
    if key.endswith("api_key_env") and value is not None:
        return _variable_name(str(value), key, resolved)
    if not isinstance(value, str) or _is_used_as_given(path):
        return value
    if key.endswith("server.url"):
        _require_plain_address(value, key)
    value = replace_credentials(value, stars_for if resolved else partial(_stars_for_given, key=key))
    return _KEY_IN_QUERY.sub(r"\1***", value)


def _stars_for_given(secret: str, key: str) -> str:
    if _FROM_ENVIRONMENT.fullmatch(secret):
        return secret
    remedy = "Write it there, or ${oc.env:NAME} to take it from the environment."
    if STARS.fullmatch(secret):
        raise InputError(f"{key} has {secret} in place of a secret, which gates never prints. {remedy}")
    if "${" in secret:
        raise InputError(f"{key} builds its credentials from other text, which would be recorded. {remedy}")
    return stars_for(secret)


def _variable_name(name: str, key: str, resolved: bool) -> str:
    """The value of `api_key_env`, as stars if it names no variable here and so may be the key itself."""
    if name in os.environ or (STARS.fullmatch(name) if resolved else "${" in name):
        return name
    if resolved or STARS.fullmatch(name):
        raise InputError(f"{key} names no variable that is set. Give the variable's name, never the key.")
    return stars_for(name)


def _require_plain_address(url: str, key: str) -> None:
    """Refuse, without quoting it, a URL in which a key could hide outside its user and password."""
    if "@" in url and "://" not in url and "${" not in url:
        raise InputError(f"{key} has no scheme. Start it with http:// or https://.")
    found = IN_URL.search(url)
    port_as_password = found and re.match(r"\d+[/?#]", found["password"] or "")
    if port_as_password or re.search(r"[?#]|(?<!://)@", IN_URL.sub("", url)):
        raise InputError(
            f"{key} has a query, or an @ after a /. Give the address alone, and the key through "
            "server.api_key_env. In a user or a password, write / as %2F, ? as %3F and # as %23."
        )


def _is_used_as_given(path: Sequence[str]) -> bool:
    """Whether the setting must keep its secrets: a prompt, or a launcher's setting such as a proxy's URL."""
    return "prompts" in path[:1] or "texts" in path or ("hydra" in path[:1] and "sweeper" not in path)
