"""Keeps a server's credentials out of all that is written or printed.

The config holds stars in their place: `***` for a run's first secret, `***2` for its second. The secrets
themselves are in an environment variable, which child processes and launchers inherit and nothing records.
"""

import json
import os
import re
from collections.abc import Callable

from gates.common.errors import InputError

VARIABLE = "GATES_CONCEALED_PASSWORDS"
STARS = re.compile(r"\*\*\*\d*")
SHORTEST_KEY = 8
"""Beside a password, a URL's user of this many characters is taken for a key too."""

# A password runs to the last `@` of its URL, since people leave `@`, `/` and `#` in it unescaped.
_CREDENTIALS = (
    r"(?<=://)(?P<user>(?:\$\{[^}]*\}|(?!\$\{)[^\s:/?#\[])*)(?::(?!//)(?P<password>(?:(?!://)%s)*))?(?=@)"
)
IN_URL = re.compile(_CREDENTIALS % ".", re.DOTALL)
_IN_PROSE = re.compile(_CREDENTIALS % r"\S")
_QUERY = re.compile(r"(://[^\s?#]*[?#])[^\s'\"]+")
_KEY_VARIABLE = re.compile(r"(api_key_env(?:=|: ?)['\"]?)(?!null\b|\$\{|\*\*\*)([^\s'\"}]+)")


def replace_credentials(text: str, replace: Callable[[str], str], pattern: re.Pattern[str] = IN_URL) -> str:
    """Apply `replace` to the password of each URL in `text`, and to its user where that may be a key."""

    def replaced(match: re.Match[str]) -> str:
        user, password = match["user"], match["password"]
        if not password:
            return (user and replace(user)) + ("" if password is None else ":")
        may_be_key = STARS.fullmatch(user) or (len(user) >= SHORTEST_KEY and "${" not in match[0])
        password = replace(password)
        return f"{replace(user) if may_be_key else user}:{password}"

    return pattern.sub(replaced, text)


def stars_for(secret: str) -> str:
    """Remember `secret`, and return the stars that stand for it."""
    if STARS.fullmatch(secret):
        return secret
    kept = _kept()
    stars = kept.setdefault(secret, f"***{len(kept) + 1}" if kept else "***")
    os.environ[VARIABLE] = json.dumps(kept)
    return stars


def revealed(text: str) -> str:
    """The secret that `text` stands for, or `text` itself. It must reach no message and no file."""
    secrets = {stars: secret for secret, stars in _kept().items()}
    if STARS.fullmatch(text) and text not in secrets:
        raise InputError(
            "The server's credentials did not reach this job. Let the launcher pass on the environment, "
            f"or at least {VARIABLE}."
        )
    return secrets.get(text, text)


def real_url(url: str) -> str:
    """The URL to connect to. It must reach no message and no file."""
    return replace_credentials(url, revealed)


def masked(message: str) -> str:
    """`message` with stars for the credentials and the query of any URL, and for a key in `api_key_env`."""
    for secret, stars in _kept().items():
        message = message.replace(f":{secret}@", f":{stars}@")
    message = replace_credentials(
        message, lambda part: part if STARS.fullmatch(part) or part.startswith("${") else "***", _IN_PROSE
    )
    message = _KEY_VARIABLE.sub(
        lambda match: match[0] if match[2] in os.environ else f"{match[1]}***", message
    )
    return _QUERY.sub(r"\1***", message)


def _kept() -> dict[str, str]:
    """Secret -> stars."""
    return json.loads(os.environ.get(VARIABLE, "{}"))
