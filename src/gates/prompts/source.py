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
    """A record holds no prompt that can run. In a log it is left out and counted."""


@dataclass
class Source:
    """A file that is being read."""

    name: str
    settings: PromptSettings
    notes: list[str] = field(default_factory=list)
    whole: bool = True
    """False while only its start has been read."""

    def line(self, number: int) -> str:
        return f"{self.name}, line {number}"

    def note(self, remark: str) -> None:
        """Tell the user of a guess, or of something left out."""
        if (sentence := f"{self.name}: {remark}") not in self.notes:
            self.notes.append(sentence)


def excerpt(text: str) -> str:
    """The start of a piece of the user's file, quoted for a message."""
    return repr(text if len(text) <= 60 else text[:60] + "…")


def too_large(name: str, how: str = "is larger than") -> InputError:
    return InputError(
        f"{name} {how} the limit of {MAX_BYTES >> 20} MiB for a prompt file. "
        "Take its first prompts with prompts.limit=N, or copy those that you need into a smaller file."
    )
