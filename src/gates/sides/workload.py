"""What every side of a run is asked to generate."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

from gates.common.progress import progress
from gates.engines.engine import slot_lengths
from gates.engines.protocols import Generated
from gates.settings.generation import GenerationSettings


@dataclass(frozen=True)
class Workload:
    prompts: list[list[int]]
    settings: GenerationSettings
    end_tokens: frozenset[int]

    @property
    def steps(self) -> int:
        """The most tokens that a side generates."""
        return len(self.prompts) * self.settings.max_new_tokens

    @property
    def slot_lengths(self) -> list[int]:
        """The length of each slot of the KV cache that generation opens."""
        return slot_lengths(self.prompts, self.settings)

    def at_batch(self, size: int) -> Self:
        return replace(self, settings=replace(self.settings, batch_size=size))

    def cut_to(self, steps: int) -> Self:
        """With answers of at most `steps` tokens."""
        return replace(
            self, settings=replace(self.settings, max_new_tokens=min(steps, self.settings.max_new_tokens))
        )

    def only(self, indices: Iterable[int]) -> Self:
        return replace(self, prompts=[self.prompts[index] for index in indices])

    def run(self, generate: Callable[..., list[Generated]], label: str) -> list[Generated]:
        """Call a runner's `generate`, under a progress bar."""
        with progress(label, self.steps) as advance:
            return generate(self.prompts, self.settings, self.end_tokens, advance)
