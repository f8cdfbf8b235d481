"""Settings of `mode=rank`."""

from dataclasses import dataclass

from gates.common.errors import InputError


@dataclass
class RankSettings:
    probe_prompts: int = 8
    """The number of prompts on which each part is measured, spread evenly over the input."""
    prompt: int | None = None
    """The index of one prompt, to measure on it alone."""

    def validate(self) -> None:
        if self.probe_prompts < 1:
            raise InputError(f"rank.probe_prompts={self.probe_prompts} is too few. Set it to 1 or more.")
        if self.prompt is not None and self.prompt < 0:
            raise InputError(f"rank.prompt={self.prompt} is negative. Indices start at 0.")
