"""Near-ties in routing, told from faults by a run in which the reference takes the candidate's experts.

Noise far too small to fail can swap a token's last expert, and the sum then differs by much. Where both
sides take the same experts, every other error remains, and the candidate's pass is the same as before.
"""

from gates.modes.trace.aligner import Alignment, Pairing
from gates.modes.trace.finding import Finding, cause_at
from gates.modes.trace.routes import Flip, Routed
from gates.results.trace import Cause

_LARGER = 2
"""A flip that does not raise a token's error this many times is part of the noise."""


def may_have_flipped(pairing: Pairing, alignment: Alignment) -> bool:
    if pairing.isolate:
        return False
    if pairing.chosen is None:  # its rule is not known, so any difference may do
        return any(not each.reference.values.equal(each.candidate.values) for each in alignment.routed)
    return any(each.flips(pairing.chosen) for each in alignment.routed)


def flips_note(pairing: Pairing, alignment: Alignment) -> str | None:
    if pairing.chosen is None or pairing.isolate:
        return None
    flips = sum(len(each.flips(pairing.chosen)) for each in alignment.routed)
    choices = sum(len(each.reference.values) for each in alignment.routed)
    return f"The sides took other experts in {flips:,} of {choices:,} choices." if flips else None


def near_tie(pairing: Pairing, free: Alignment, alike: Alignment) -> Cause | None:
    """Where the first failure of `free` is gone in `alike`, which routes alike and shows no fault."""
    end = next((index for index, point in enumerate(free.breakpoints) if not point["passed"]), None)
    if end is None or end >= len(alike.breakpoints) or not alike.breakpoints[end]["passed"]:
        return None

    def worst_row(alignment: Alignment, routed: Routed) -> float:
        return alignment.breakpoints[routed.index + 1]["worst_row_relative_l2"] or 0.0

    def flips(routed: Routed) -> list[Flip]:
        return routed.flips(pairing.chosen) if pairing.chosen else []

    earlier = [each for each in free.routed if each.index < end and (flips(each) or not pairing.chosen)]
    if not earlier:
        return None
    routed = max(earlier, key=lambda each: worst_row(free, each) - worst_row(alike, each))
    if worst_row(free, routed) < _LARGER * worst_row(alike, routed):
        return None
    after = free.breakpoints[routed.index + 1]
    found = f"scores that differ by noise alone give position {after['position']} other experts or weights"
    if flipped := sorted(flips(routed), key=lambda flip: flip.position != after["position"]):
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
