"""What a test for one kind of fault gives, and what such tests share."""

from collections.abc import Callable
from typing import NamedTuple

from gates.results.trace import Cause, CauseKind, OpLocation, place_name

EXPLAINS = 0.9
"""The share of the squared error that a fitted fault must account for."""


class Finding(NamedTuple):
    kind: CauseKind
    text: str
    """Continues a sentence that has named the place."""


def cause_at(place: OpLocation, finding: Finding) -> Cause:
    sentence = f"At {place_name(place['op'], place['layer'])}, {finding.text}."
    return {
        "kind": finding.kind,
        "op": place["op"],
        "layer": place["layer"],
        "step": place["step"],
        "sentence": sentence,
    }


def minimize(misfit: Callable[[float], float]) -> float:
    """The best factor from 1/64 to 64, on ever finer grids."""
    centre = 0.0
    for step in (1.0, 1 / 6, 1 / 36, 1 / 216):
        centre = min((centre + step * offset for offset in range(-6, 7)), key=lambda power: misfit(2**power))
    return 2**centre
