"""Which prompts to run."""

from dataclasses import dataclass, field


@dataclass
class PromptSettings:
    name: str = "default"
    """The suite's label."""
    texts: list[str] = field(default_factory=list)
    """The suite's prompts."""
    file: str | None = None
    """A file of prompts, which replaces `texts`."""
    chat: bool = True
    """Apply the model's chat template, if it has one."""
    max_new_tokens: int = 64
    """The suite's length, and the default of `generation.max_new_tokens`."""

    def validate(self) -> None:
        pass
