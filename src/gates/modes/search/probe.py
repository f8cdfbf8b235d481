"""A cheap measure of KL: prefill reads a prompt with its answer, and the head scores every position.

It only ranks matrices. Whether a mix passes is always measured through decode.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from gates.compare.measures import finite_or_none, kl_divergence
from gates.engines.engine import ProbedEngine
from gates.engines.protocols import Tokens

ANSWER_TOKENS = 128
# A quarter of bf16's step: it changes how some values round, and next to nothing else.
NUDGE = 2.0**-10


class Prober:
    """Runs `reference` once, and keeps its logits for up to `count` × ANSWER_TOKENS positions."""

    def __init__(self, reference: ProbedEngine, prompts: Tokens, answers: Tokens, count: int) -> None:
        count = min(count, len(prompts))
        chosen = [place * len(prompts) // count for place in range(count)]
        self._texts = [(prompts[i], answers[i][:ANSWER_TOKENS]) for i in chosen]
        self._reference = reference
        self._expected = list(self._logits(reference, nudged=False))

    def mean_kl(self, engine: ProbedEngine, nudged: bool = False) -> float | None:
        """None where logits are not finite."""
        divergences = [
            kl_divergence(expected.double().log_softmax(1), logits.double().log_softmax(1))
            for expected, logits in zip(self._expected, self._logits(engine, nudged), strict=True)
        ]
        return finite_or_none(torch.cat(divergences).mean().item())

    def rounding_floor(self) -> float:
        """The KL that comes from activations rounding another way, with no weight changed."""
        return self.mean_kl(self._reference, nudged=True) or 0.0

    def _logits(self, engine: ProbedEngine, nudged: bool) -> Iterator[Tensor]:
        """[answer tokens, vocab] for each text."""

        def tap(op: str, layer: int | None, output: Tensor) -> Tensor:
            if op == "embedding" and nudged:
                columns = torch.arange(output.shape[1], device=output.device)
                return output * (1 + NUDGE * columns.cos())
            return output

        for prompt, answer in self._texts:
            yield engine.read([*prompt, *answer[:-1]], len(answer), tap)
