"""How much to generate, and how many prompts at a time."""

from dataclasses import dataclass

from gates.common.errors import InputError


@dataclass
class GenerationSettings:
    max_new_tokens: int = 64
    """Tokens to generate for each prompt. Each suite sets its own default."""
    batch_size: int = 16
    """Prompts decoded at once, or concurrent requests to a server."""
    stop_at_eos: bool = True
    """End a sequence at an end token, which stays in it."""

    def validate(self) -> None:
        for name in ("max_new_tokens", "batch_size"):
            if (value := getattr(self, name)) < 1:
                raise InputError(f"generation.{name}={value} leaves nothing to compare. Set it to 1 or more.")
