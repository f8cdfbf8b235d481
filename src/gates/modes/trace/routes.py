"""The routers' scores of a run, and the experts that follow from them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gates.modes.trace.finding import Finding
from gates.modes.trace.stepper import Output

# With fewer tokens on either hand, an expert's error must be beyond its formats' to count.
_LEAST_ROWS = 4
_STANDS_OUT = 2


def best_experts(scores: Tensor, chosen: int) -> Tensor:
    """[rows, chosen], the best first, and the lowest id on a tie."""
    return scores.argsort(dim=1, descending=True, stable=True)[:, :chosen]


def _taken(scores: Tensor, chosen: int) -> Tensor:
    """[rows, experts]"""
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, best_experts(scores, chosen), True)


class Flip(NamedTuple):
    """One token's other choice of experts."""

    position: int
    dropped: int
    """The best of those that the reference alone chose."""
    added: int
    """The worst, by the reference's scores, of those that the candidate alone chose."""
    margin: float
    """Between those two, in the reference's scores."""
    error: float
    """The largest in any of the token's scores."""


@dataclass
class Routed:
    """One `router` breakpoint."""

    index: int
    """Among the run's breakpoints."""
    reference: Output
    candidate: Output
    errors: Tensor | None = None
    """Each row's relative L2 at the `experts` that follows."""

    def flips(self, chosen: int) -> list[Flip]:
        ours, theirs = self.reference.values, self.candidate.values
        here, there = _taken(ours, chosen), _taken(theirs, chosen)
        best, dropped = ours.where(here & ~there, -torch.inf).max(dim=1)
        worst, added = ours.where(there & ~here, torch.inf).min(dim=1)
        errors = (theirs - ours).abs().amax(dim=1)
        return [
            Flip(
                self.reference.position + row,
                int(dropped[row]),
                int(added[row]),
                float(best[row] - worst[row]),
                float(errors[row]),
            )
            for row in (here != there).any(dim=1).nonzero().flatten().tolist()
        ]


def stray_expert(scores: Tensor, errors: Tensor, chosen: int, floor: float, allowed: float) -> Finding | None:
    """An expert whose tokens alone are wrong. Both sides followed `scores`, and `errors` has each row's.

    An error below `floor` is no fault, and the formats explain one of `allowed`.
    """
    taken = _taken(scores, chosen)[errors.isfinite()]
    errors = errors[errors.isfinite()].double()
    inside, outside = taken.sum(0), (~taken).sum(0)
    # The variance that lies between an expert's tokens and the others.
    lift = (errors - errors.mean()) @ taken.double()
    contrast = (lift.clamp(min=0).square() / (inside * outside)).nan_to_num(0, 0, 0)
    if not contrast.any():
        return None
    rows = taken[:, contrast.argmax()]
    own, others = float(errors[rows].median()), float(errors[~rows].square().mean().sqrt())
    enough = min(rows.sum(), (~rows).sum()) >= _LEAST_ROWS
    if own <= max(_STANDS_OUT * others, floor if enough else allowed):
        return None
    experts = (taken == rows[:, None]).all(0).nonzero().flatten().tolist()
    return Finding(
        "expert",
        f"the {int(rows.sum())} of {len(rows)} tokens that go to expert {' or '.join(map(str, experts))} are "
        f"off by {own:.2g}, and the others by {others:.2g}: that expert's weights or scales are wrong",
    )
