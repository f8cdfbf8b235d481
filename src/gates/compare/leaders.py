"""The largest logits of each step, kept as a side generates, so that a flip's margin needs no second pass."""

from collections.abc import Sequence

from torch import Tensor

from gates.engines.generation import PromptStep
from gates.engines.protocols import Session, Step

KEPT = 8


class Leaders:
    """A `Watch`. What it keeps stays on the device."""

    def __init__(self) -> None:
        self._steps: list[tuple[Tensor, Tensor]] = []
        self._rows: dict[PromptStep, tuple[int, int]] = {}

    def __call__(self, places: Sequence[PromptStep], step: Step, session: Session) -> None:
        self._rows |= {place: (len(self._steps), row) for row, place in enumerate(places)}
        self._steps.append(step.logits.topk(min(KEPT, step.logits.shape[1]), sorted=False))

    def scores(self, prompt: int, step: int) -> dict[int, float]:
        """Token -> logit. Empty for a step that it has not seen."""
        if (prompt, step) not in self._rows:
            return {}
        index, row = self._rows[prompt, step]
        logits, ids = (part[row].tolist() for part in self._steps[index])
        return dict(zip(ids, logits, strict=True))
