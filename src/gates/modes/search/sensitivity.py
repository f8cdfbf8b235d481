"""Estimates the KL that each format would cost in each matrix, from one probe a matrix.

Eight bits in one matrix move the logits less than rounding does. So a probe takes the matrix's coarsest
format, and the others are scaled from it, as KL grows with the square of the weights' error.
"""

import math
from dataclasses import dataclass, field

from gates.common.errors import InputError
from gates.common.progress import progress
from gates.formats.registry import HEAD_ONLY
from gates.modes.search.budget import Budget
from gates.modes.search.probe import Prober
from gates.modes.search.ranking import Choice
from gates.modes.search.space import HEAD, Changes, Site, Space
from gates.results.search import Probe
from gates.settings.policy import ROLES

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


def plan_probes(space: Space, budget: Budget) -> list[Changes]:
    """Where the budget allows no probe for each matrix, a role's neighbouring layers share one."""
    coarsest = {
        matrix: max(options, key=lambda option: option.error or 0).format
        for matrix, options in space.options.items()
        if any(option.error for option in options)
    }
    head = [{HEAD: option.format} for option in space.options[HEAD]]
    by_role = [found for role in ROLES if (found := [each for each in coarsest if each.role == role])]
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
