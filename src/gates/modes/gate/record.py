"""What the two sides did on the prompts: all that the checks of tokens and logits are judged from."""

from dataclasses import dataclass

import pandas as pd

from gates.compare.flips import Texts
from gates.engines.generation import Generated
from gates.engines.protocols import Placement
from gates.results.result import Divergence, Memory, NoiseFloor


@dataclass(frozen=True)
class Generation:
    sequences: list[Generated]
    memory: Memory
    generated: bool
    """False where an earlier run recorded the tokens."""


@dataclass(frozen=True)
class Record:
    baseline: Generation
    candidate: Generation
    texts: Texts
    divergences: list[Divergence | None]
    comparison: pd.DataFrame | None
    floor: NoiseFloor | None
    tie_margin: float
    steps: list[int]
    """For each prompt, the steps that the deciding check compares."""
    ran: list[Placement]
    """The matrices that ran in the passes which that check is judged from."""

    @property
    def broken_at(self) -> tuple[int, int] | None:
        """The prompt and step of the first logits that were not finite, on either side."""
        found = [
            (prompt, len(each.tokens))
            for side in (self.baseline, self.candidate)
            for prompt, each in enumerate(side.sequences)
            if not each.finite
        ]
        if self.comparison is not None:
            broken = self.comparison[~self.comparison.finite]
            found += zip(broken.prompt.tolist(), broken.step.tolist(), strict=True)
        return min(found, default=None)
