"""A prompt as it was written, before any tokenizer has seen it."""

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """Holds one of `text`, `messages` and `tokens`."""

    where: str
    """For messages, such as `prompts.csv, line 3`."""
    text: str | None = None
    messages: list[Message] | None = None
    tokens: list[int] | None = None
