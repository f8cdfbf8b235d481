"""What both sides of a trace read."""

from collections.abc import Sequence
from typing import NamedTuple

from gates.checkpoint import Model
from gates.common.errors import InputError


class Script(NamedTuple):
    """A prefill, then the other tokens one by one."""

    tokens: Sequence[int]
    prefilled: int

    @property
    def last_step(self) -> int:
        return len(self.tokens) - self.prefilled

    def span(self, step: int) -> range:
        """The positions that this step reads."""
        end = self.prefilled + step
        return range(end - 1 if step else 0, end)


def script_of(tokens: Sequence[int], position: int | None, *models: Model) -> Script:
    """Raw ids, checked against `models`. Without a position, the last is decoded, so that both paths run."""
    for model in models:
        if outside := [token for token in tokens if not 0 <= token < model.vocab_size]:
            raise InputError(
                f"trace.tokens holds {outside[0]}, but {model.name} has ids 0 to {model.vocab_size - 1}."
            )
        if len(tokens) > model.context:
            raise InputError(
                f"trace.tokens holds {len(tokens)} ids, but the context of {model.name} is {model.context}."
            )
    return Script(list(tokens), position or max(len(tokens) - 1, 1))
