"""How a step at which the sides choose different tokens is classed and shown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gates.results.result import FlipKind

CONTEXT_TOKENS = 16


@dataclass(frozen=True)
class Texts:
    """The prompts and the baseline's tokens, as a reader sees them."""

    prompts: Sequence[Sequence[int]]
    sequences: Sequence[Sequence[int]]
    decode: Callable[[Sequence[int]], str]

    def context(self, prompt: int, step: int) -> str:
        history = [*self.prompts[prompt][-CONTEXT_TOKENS:], *self.sequences[prompt][:step]]
        return self.decode(history[-CONTEXT_TOKENS:])

    def token(self, token: int | None) -> str | None:
        return None if token is None else self.decode([token])


def flip_kind(margin: float, tie_margin: float) -> FlipKind:
    return "near_tie" if abs(margin) <= tie_margin else "damage"
