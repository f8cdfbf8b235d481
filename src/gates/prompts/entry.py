"""A prompt as it was written, before any tokenizer has seen it."""

from dataclasses import dataclass, field

from gates.settings.prompts import PromptSettings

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
