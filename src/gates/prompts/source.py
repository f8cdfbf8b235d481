"""A prompt file that is being read, and its limits."""

from dataclasses import dataclass, field

from gates.common.errors import InputError
from gates.settings.prompts import PromptSettings

# All limits are far above real use.
MAX_BYTES = 64 * 2**20
"""Of the file, and of what compression makes of it."""
MAX_PROMPTS = 100_000


class NoPrompt(InputError):
    """A record has no prompt of text. In a log that is no fault."""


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
    """A piece of a user's file, fit for a message."""
    return repr(text if len(text) <= 60 else text[:60] + "…")


def only_text_note(errors: list[InputError]) -> str:
    """For records whose text can run, as it did in release 0.1, while the rest of them cannot."""
    return (
        f"Of {len(errors):,} of the prompts only the plain text runs, with no tools or other fields. "
        f"The first cause: {errors[0]}"
    )


def too_large(name: str, how: str = "is larger than") -> InputError:
    return InputError(
        f"{name} {how} the limit of {MAX_BYTES >> 20} MiB for a prompt file. "
        "Take its first prompts with prompts.limit=N, or copy those that you need into a smaller file."
    )
