"""Keeps the password of a server's URL out of all that is written or printed.

The config holds stars in its place: `***` for a run's first password, `***2` for its second. The passwords
themselves are in an environment variable, which child processes and launchers inherit and nothing records.
"""

import json
import os
import re

from gates.common.errors import InputError

VARIABLE = "GATES_CONCEALED_PASSWORDS"
STARS = re.compile(r"\*\*\*\d*")

# A password runs to the last `@` of its URL, since people leave `@`, `/` and `#` in it unescaped.
_USER = r"(://(?:\$\{[^}]*\}|(?!\$\{)[^\s:/\[])*:)"
IN_URL = re.compile(_USER + r"((?:(?!://).)+)(?=@)", re.DOTALL)
_IN_PROSE = re.compile(_USER + r"(?!\$\{)((?:(?!://)\S)+)(?=@)")


def concealed(text: str) -> str:
    """`text` with stars for each URL's password, which `real_url` can put back."""

    def stars_for(match: re.Match[str]) -> str:
        if STARS.fullmatch(match[2]):
            return match[0]
        kept = _kept()
        stars = kept.setdefault(match[2], f"***{len(kept) + 1}" if kept else "***")
        os.environ[VARIABLE] = json.dumps(kept)
        return match[1] + stars

    return IN_URL.sub(stars_for, text)


def real_url(url: str) -> str:
    """The URL to connect to. It must reach no message and no file."""
    passwords = {stars: password for password, stars in _kept().items()}

    def password_for(match: re.Match[str]) -> str:
        if STARS.fullmatch(match[2]) and match[2] not in passwords:
            raise InputError(
                f"The password of {url} did not reach this job. Let the launcher pass on the environment, "
                f"or at least {VARIABLE}."
            )
        return match[1] + passwords.get(match[2], match[2])

    return IN_URL.sub(password_for, url)


def masked(message: str) -> str:
    """`message` with stars for the password of any URL that it quotes."""
    for password, stars in _kept().items():
        message = message.replace(f":{password}@", f":{stars}@")
    return _IN_PROSE.sub(lambda match: match[0] if STARS.fullmatch(match[2]) else f"{match[1]}***", message)


def _kept() -> dict[str, str]:
    """Password -> stars."""
    return json.loads(os.environ.get(VARIABLE, "{}"))
