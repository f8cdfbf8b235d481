"""The errors that end a run with one message and no traceback."""

from collections.abc import Collection


class InputError(Exception):
    """Bad input or config (exit 2). The message names the cause and the remedy."""


class ServerError(Exception):
    """A server died, stalled or broke its protocol (exit 3). The message names the cause and the remedy."""


def require_one_of(setting: str, value: object, valid: Collection[str]) -> None:
    if value not in valid:
        raise InputError(f"{setting}={value} is not valid. Choose one of: {', '.join(valid)}.")
