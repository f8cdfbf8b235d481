"""A prompt file that is being read, and its limits."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gates.common.errors import InputError
from gates.settings.prompts import PromptSettings

# All limits are far above real use.
MAX_BYTES = 64 * 2**20
"""The most that is read of a file, after decompression."""
MAX_PROMPTS = 100_000

Records = Iterator[tuple[str, Any]]
"""A file's records, each after its place in the file, such as `prompts.csv, line 3`."""


class NoPrompt(InputError):
    """A record holds no prompt, as a health check's does. In a log it is left out and counted."""


class EmptyConversation(NoPrompt):
    """A conversation has no turn by the user. In any file it is left out and counted."""


class Unreadable(NoPrompt):
    """A record holds a request that cannot run here, such as one with an image."""


@dataclass
class Source:
    """A file that is being read."""

    name: str
    settings: PromptSettings
    context: int = MAX_BYTES
    """The model's context. No list in a prompt can have more items."""
    notes: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    """A sentence on each kind of request, or part of one, that the file has and the run leaves out."""
    whole: bool = True
    """False while only its start has been read."""

    def line(self, number: int) -> str:
        return f"{self.name}, line {number}"

    def note(self, remark: str) -> None:
        """Tell the user of a guess, or of something left out."""
        if (sentence := f"{self.name}: {remark}") not in self.notes:
            self.notes.append(sentence)

    def leave_out(self, remark: str) -> None:
        """Record that the run does not cover something that users send."""
        if (sentence := f"{self.name}: {remark}") not in self.unread:
            self.unread.append(sentence)

    def require_short(self, items: int, where: str) -> None:
        """Refuse a list by its length, before any of its items is looked at."""
        if items > self.context:
            raise InputError(
                f"{where} has more ids, messages or parts than fit the model's context of "
                f"{self.context:,} tokens. Shorten the prompt."
            )


def excerpt(text: str) -> str:
    """The start of a piece of the user's file, in the quotes that keep it out of public reports."""
    return repr(text if len(text) <= 60 else text[:60] + "…")


def too_large(name: str, how: str = "is larger than") -> InputError:
    return InputError(
        f"{name} {how} the limit of {MAX_BYTES >> 20} MiB for a prompt file. "
        "Take its first prompts with prompts.limit=N, or copy those that you need into a smaller file."
    )
