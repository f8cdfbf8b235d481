"""Near-ties in routing, told from faults by a run in which the reference takes the candidate's experts.

Noise far too small to fail can swap a token's last expert, and the sum then differs by much. Where both
sides take the same experts, every other error remains, and the candidate's pass is the same as before.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gates.modes.trace.aligner import Alignment, Pairing, Routed
from gates.modes.trace.patterns import Finding, cause_at
from gates.results.trace import Cause

_LARGER = 2
"""A flip that does not raise a token's error this many times is part of the noise."""


def best_experts(scores: Tensor, chosen: int) -> Tensor:
    """[rows, chosen], the best first, and the lowest id on a tie."""
    return scores.argsort(dim=1, descending=True, stable=True)[:, :chosen]


def taken_experts(scores: Tensor, chosen: int) -> Tensor:
    """[rows, experts], true where the row takes that expert."""
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, best_experts(scores, chosen), True)


class Flip(NamedTuple):
    """A token for which the sides chose different experts."""

    position: int
    dropped: int
    """The best of those that the reference alone chose."""
    added: int
    """The worst, by the reference's scores, of those that the candidate alone chose."""
    margin: float
    """The gap between those two in the reference's scores."""
    error: float
    """The largest error in any of the token's scores."""


def _flips(routed: Routed, chosen: int | None) -> list[Flip]:
    """The tokens for which the sides chose different experts. Empty where the rule of choice is not known."""
    if chosen is None:
        return []
    ours, theirs = routed.reference.values, routed.candidate.values
    here, there = taken_experts(ours, chosen), taken_experts(theirs, chosen)
    best, dropped = ours.where(here & ~there, -torch.inf).max(dim=1)
    worst, added = ours.where(there & ~here, torch.inf).min(dim=1)
    errors = (theirs - ours).abs().amax(dim=1)
    return [
        Flip(
            routed.reference.position + row,
            int(dropped[row]),
            int(added[row]),
            float(best[row] - worst[row]),
            float(errors[row]),
        )
        for row in (here != there).any(dim=1).nonzero().flatten().tolist()
    ]


def may_have_flipped(pairing: Pairing, alignment: Alignment) -> bool:
    if pairing.isolate:
        return False
    if pairing.chosen is None:  # its rule is not known, so any difference may do
        return any(not each.reference.values.equal(each.candidate.values) for each in alignment.routed)
    return any(_flips(each, pairing.chosen) for each in alignment.routed)


def flips_note(pairing: Pairing, alignment: Alignment) -> str | None:
    if pairing.chosen is None or pairing.isolate:
        return None
    flips = sum(len(_flips(each, pairing.chosen)) for each in alignment.routed)
    choices = sum(len(each.reference.values) for each in alignment.routed)
    return f"The sides took other experts in {flips:,} of {choices:,} choices." if flips else None


def near_tie(pairing: Pairing, free: Alignment, alike: Alignment) -> Cause | None:
    """The flip that caused the first failure of the run `free`, if the run `alike` passes there.

    In `alike`, both sides took the same experts.
    """
    end = next((index for index, point in enumerate(free.breakpoints) if not point["passed"]), None)
    if end is None or end >= len(alike.breakpoints) or not alike.breakpoints[end]["passed"]:
        return None

    def worst_row(alignment: Alignment, routed: Routed) -> float:
        return alignment.breakpoints[routed.index + 1]["worst_row_relative_l2"] or 0.0

    earlier = [
        each
        for each in free.routed
        if each.index < end and (not pairing.chosen or _flips(each, pairing.chosen))
    ]
    if not earlier:
        return None
    routed = max(earlier, key=lambda each: worst_row(free, each) - worst_row(alike, each))
    if worst_row(free, routed) < _LARGER * worst_row(alike, routed):
        return None
    after = free.breakpoints[routed.index + 1]
    found = f"scores that differ by noise alone give position {after['position']} other experts or weights"
    if flipped := sorted(_flips(routed, pairing.chosen), key=lambda flip: flip.position != after["position"]):
        position, dropped, added, margin, error = flipped[0]
        found = (
            f"position {position} takes expert {added} in place of expert {dropped}, whose score led by "
            f"{margin:.2g} where noise moves a score by up to {error:.2g}"
        )
    text = (
        f"{found}. With the same experts on both sides, the largest error of a token at {after['op']} falls "
        f"from {worst_row(free, routed):.2g} to {worst_row(alike, routed):.2g}: a flipped near-tie in "
        "routing, with no sign of a faulty op"
    )
    return cause_at(routed.reference.place, Finding("routing_tie", text))
