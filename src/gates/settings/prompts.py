"""Which prompts to run."""

import io
from dataclasses import dataclass, field
from typing import Any

from gates.common.errors import InputError, require_one_of

FILE_FORMATS = ("txt", "jsonl", "json", "csv", "tsv", "yaml", "parquet")
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "none": None}


@dataclass
class ShortSuite:
    """The suite that comes before the long prompts."""

    name: str = ""
    texts: list[str] = field(default_factory=list)
    max_new_tokens: int = 0


@dataclass
class PromptSettings:
    name: str = "default"
    """The suite's label."""
    texts: list[str] = field(default_factory=list)
    """The prompts, as a list."""
    generated: int = 0
    """The number of prompts that `prompts=long` generates."""
    max_context: int | None = None
    """The most tokens of such a prompt with its answer."""
    short: ShortSuite = field(default_factory=ShortSuite)
    """The prompts that come before the long ones in the suite `deep`."""
    depth: int | None = None
    """The most tokens of a long prompt in `deep`, with its answer. 0 leaves them out."""
    file: str | None = None
    """A file of prompts, which replaces `texts`."""
    chat: bool = True
    """Apply the model's chat template, if it has one."""
    template_options: dict[str, Any] = field(default_factory=dict)
    """Arguments for the chat template, such as `enable_thinking`."""
    max_new_tokens: int = 64
    """The suite's default for `generation.max_new_tokens`."""
    limit: int | None = None
    """Take only this many prompts, from the start."""

    # The rest settle what a file leaves open.
    format: str | None = None
    """The file's format, where its extension does not tell."""
    encoding: str | None = None
    """The file's encoding, such as `cp1251`."""
    column: str | None = None
    """The column, key or path that holds the prompts, such as `request.body`."""
    delimiter: str | None = None
    """`comma`, `semicolon`, `tab`, `pipe` or `none`."""
    header: int | None = None
    """The line that holds a table's header, from 1. With 0 there is none."""

    @property
    def has_long(self) -> bool:
        """Whether the run reaches the long prompts after `short`."""
        count = len(self.short.texts)
        return bool(count) and not self.texts and self.file is None and (self.limit or count + 1) > count

    def answer_room(self, max_new_tokens: int) -> int:
        """The tokens that a generated prompt leaves free. A run with fewer new ones keeps its prompts."""
        return max(max_new_tokens, self.max_new_tokens)

    def validate(self) -> None:
        if self.depth is not None and (self.depth < 0 or not self.has_long):
            raise InputError(
                f"prompts.depth={self.depth} must be 0 or more, and applies only to the long prompts that "
                "end the suite `deep`. Correct it, or remove it."
            )
        if self.limit is not None and self.limit < 1:
            raise InputError(f"prompts.limit={self.limit} leaves no prompts. Set it to 1 or more.")
        if self.generated < 0:
            raise InputError(f"prompts.generated={self.generated} is no count. Set it to 1 or more.")
        if self.max_context is not None and not self.generated:
            raise InputError("prompts.max_context bounds generated prompts. Set prompts=long, or remove it.")
        if self.header is not None and self.header < 0:
            raise InputError(f"prompts.header={self.header} is no line. Count from 1, or give 0 for none.")
        if self.format is not None:
            require_one_of("prompts.format", self.format, FILE_FORMATS)
        if self.delimiter is not None:
            require_one_of("prompts.delimiter", self.delimiter, DELIMITERS)
        if self.encoding is not None:
            try:
                io.TextIOWrapper(io.BytesIO(), self.encoding)
            except LookupError:
                raise InputError(
                    f"prompts.encoding={self.encoding} is no text encoding. "
                    "Give one such as utf-8, utf-16, cp1252, cp1251 or shift_jis."
                ) from None
        for name in ("format", "encoding", "column", "delimiter", "header"):
            if self.file is None and getattr(self, name) is not None:
                raise InputError(f"prompts.{name} describes a file. Set prompts.file=PATH, or remove it.")
