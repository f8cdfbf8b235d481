"""Estimates the KL that each format would cost in each matrix, from one probe a matrix.

Eight bits in one matrix move the logits less than rounding does. So a probe takes the matrix's coarsest
format, and the others are scaled from it, as KL grows with the square of the weights' error.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from gates.common.errors import InputError
from gates.common.progress import progress
from gates.compare.measures import finite_or_none, kl_divergence
from gates.engines.engine import ProbedEngine
from gates.engines.protocols import Tokens
from gates.formats.registry import HEAD_ONLY
from gates.modes.search.ranking import Choice
from gates.modes.search.space import HEAD, Budget, Changes, Site, Space
from gates.results.search import Probe

# A sixth of the budget is kept for trials, within these bounds.
LEAST_TRIALS, MOST_TRIALS = 4, 20
# Late layers have a lower floor than the measured one, so this share of a probe's KL always counts.
KEPT_SHARE = 0.1
# Puts a format that changes any weight after all those that change none.
LEAST_HARM = 1e-15


@dataclass
class Sensitivities:
    choices: dict[Site, list[Choice]] = field(default_factory=dict)
    probes: list[Probe] = field(default_factory=list)
    floor: float | None = None


ANSWER_TOKENS = 128
# A quarter of bf16's step: it changes how some values round, and next to nothing else.
NUDGE = 2.0**-10


class Prober:
    """A cheap KL from `reference`: prefill reads a prompt with its answer, and every position is scored.

    It only ranks matrices. Whether a mix passes is always measured through decode.
    """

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


def plan_probes(space: Space, budget: Budget) -> list[Changes]:
    """Where the budget allows no probe for each matrix, a role's neighbouring layers share one."""
    coarsest = {
        matrix: max(options, key=lambda option: option.error or 0).format
        for matrix, options in space.options.items()
        if any(option.error for option in options)
    }
    head = [{HEAD: option.format} for option in space.options[HEAD]]
    by_role = [list(found) for _, found in groupby(coarsest, key=lambda matrix: matrix.role)]
    if not by_role and not head:
        return []
    fixed = len(head) + bool(by_role)  # the floor takes one
    if (missing := fixed + len(by_role) + LEAST_TRIALS - budget.left) > 0:
        raise InputError(
            f"search.budget is {missing} short of a probe for each role, {LEAST_TRIALS} trials and the "
            f"confirmation. Raise it to {budget.limit + 1 + missing} or more, or list fewer search.formats."
        )
    trials = min(max(budget.left // 6, LEAST_TRIALS), MOST_TRIALS)
    share = max(1, (budget.left - fixed - trials) // max(1, len(by_role)))
    groups = []
    for matrices in by_role:
        count, parts = len(matrices), min(share, len(matrices))
        groups += [matrices[part * count // parts : (part + 1) * count // parts] for part in range(parts)]
    return [{matrix: coarsest[matrix] for matrix in group} for group in groups] + head


def measure_sensitivities(
    space: Space, prober: Prober, plan: list[Changes], budget: Budget, tokens_decide: bool
) -> Sensitivities:
    found = Sensitivities()
    for matrix, options in space.options.items():
        found.choices[matrix] = [Choice(each.format, each.saved, 0.0) for each in options if each.error == 0]
    if any(HEAD not in changes for changes in plan):
        budget.spend()
        found.floor = prober.rounding_floor()
    with progress("Measuring sensitivities", len(plan)) as advance:
        for changes in plan:
            budget.spend()
            kl = prober.mean_kl(space.engine(changes, prefill="same"))
            found.probes.append(
                {
                    "role": next(iter(changes)).role,
                    "layers": [matrix.layer for matrix in changes if matrix.layer is not None],
                    "formats": list(changes.values()),
                    "mean_kl": kl,
                }
            )
            if kl is not None and HEAD in changes:
                found.choices[HEAD].append(_head_choice(space, changes[HEAD], kl, tokens_decide))
            elif kl is not None:
                _share_out(max(kl - (found.floor or 0), KEPT_SHARE * kl), changes, space, found.choices)
            advance()
    return found


def _head_choice(space: Space, name: str, kl: float, tokens_decide: bool) -> Choice:
    """Nothing is rounded after the head, so its KL has no floor."""
    saved = next(option.saved for option in space.options[HEAD] if option.format == name)
    keeps_tokens = tokens_decide and name in HEAD_ONLY and HEAD_ONLY[name].keeps_argmax
    return Choice(name, saved, LEAST_HARM if keeps_tokens else kl)


def _share_out(harm: float, probed: Changes, space: Space, choices: dict[Site, list[Choice]]) -> None:
    probed_error = math.fsum(
        option.error or 0
        for matrix, name in probed.items()
        for option in space.options[matrix]
        if option.format == name
    )
    for matrix in probed:
        choices[matrix] += [
            Choice(option.format, option.saved, max(harm * option.error / probed_error, LEAST_HARM))
            for option in space.options[matrix]
            if option.error
        ]
