"""A prompt file that is being read, its limits, and its prompts as they were written."""

from dataclasses import dataclass, field

from gates.common.errors import InputError
from gates.settings.prompts import PromptSettings

# All limits are far above real use.
MAX_BYTES = 64 * 2**20
"""Of the file, and of what YAML's aliases or Parquet's compression make of it."""
MAX_PROMPTS = 100_000
MAX_DEPTH = 32
MAX_YAML_VALUES = 1_000_000

Message = dict[str, str]


@dataclass(frozen=True)
class Entry:
    """Holds one of `text`, `messages` and `tokens`."""

    where: str = field(compare=False)
    """For messages, such as `prompts.csv, line 3`."""
    text: str | None = None
    messages: list[Message] | None = None
    tokens: list[int] | None = None


@dataclass
class Source:
    """A file that is being read."""

    name: str
    settings: PromptSettings
    notes: list[str] = field(default_factory=list)

    def line(self, number: int) -> str:
        return f"{self.name}, line {number}"

    def note(self, remark: str) -> None:
        """Tell the user of a guess, or of something left out."""
        if (sentence := f"{self.name}: {remark}") not in self.notes:
            self.notes.append(sentence)


def excerpt(text: str) -> str:
    """A piece of a user's file, fit for a message."""
    return repr(text if len(text) <= 60 else text[:60] + "…")


def too_large(name: str, how: str = "is larger than") -> InputError:
    return InputError(
        f"{name} {how} the limit of {MAX_BYTES >> 20} MiB for a prompt file. "
        "Copy the prompts that you need into a smaller file."
    )


def too_deep(where: str) -> InputError:
    return InputError(
        f"{where} is nested deeper than the limit of {MAX_DEPTH} levels. Give a flat list of prompts."
    )
