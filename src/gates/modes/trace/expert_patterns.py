"""Tests for faults at `experts`, in a run where both sides followed the same router scores."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gates.modes.trace import patterns
from gates.modes.trace.aligner import ROUNDING, Alignment, Pairing
from gates.modes.trace.evidence import Evidence
from gates.modes.trace.patterns import EXPLAINS, Finding, Pair
from gates.modes.trace.routing import best_experts, taken_experts
from gates.modes.trace.sides import Script
from gates.modes.trace.stepper import Stepper
from gates.results.trace import OpLocation

_LEAD = 100.0
"""A score that leads by this much gives its expert all the weight."""
_REPRODUCED = 0.02
_TIED = 1e-6
_MOSTLY_KEPT = 0.7
"""Quantization leaves an expert far more of its output than this."""
# With fewer tokens on either hand, an expert's error must be beyond its formats' to count.
_LEAST_ROWS = 4
_STANDS_OUT = 2


def experts_fault(pairing: Pairing, suspect: OpLocation, wrong: Pair, evidence: Evidence) -> Finding | None:
    layer, chosen = suspect["layer"], pairing.chosen
    whole = evidence.pairs["experts", layer]
    routers = {at: pair for (op, at), pair in evidence.pairs.items() if op == "router"}
    every = torch.arange(len(whole.positions))
    complete = all(each.positions.equal(every) for each in (whole, *routers.values()))
    if not (chosen and layer in routers and complete):
        return None
    followed = {
        at: pair.candidate if pairing.same_routing else pair.reference for at, pair in routers.items()
    }
    return (
        _exact_tie(followed[layer][wrong.positions], wrong.positions, chosen)
        or _weighted_otherwise(pairing, suspect, wrong, followed)
        or patterns.few_elements(wrong)
        or _stray_expert(followed[layer], whole.errors, chosen, pairing.allowed_error(suspect))
    )


def stray_in_run(pairing: Pairing, alignment: Alignment, place: OpLocation) -> Finding | None:
    """An expert that stands out over all steps of an isolated trace, also within its formats' error."""
    rows = [
        (each.reference.values, each.errors)
        for each in alignment.routed
        if each.reference.layer == place["layer"] and each.errors is not None
    ]
    if place["op"] != "experts" or not rows or pairing.chosen is None:
        return None
    scores, errors = (torch.cat(each) for each in zip(*rows, strict=True))
    return _stray_expert(scores, errors, pairing.chosen, pairing.allowed_error(place))


def _stray_expert(scores: Tensor, errors: Tensor, chosen: int, allowed: float) -> Finding | None:
    """Finds an expert whose tokens alone are wrong.

    Both sides followed `scores`. `errors` has each row's relative L2, and the formats explain `allowed`.
    """
    taken = taken_experts(scores, chosen)[errors.isfinite()]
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
    if own <= max(_STANDS_OUT * others, ROUNDING if enough else allowed):
        return None
    experts = (taken == rows[:, None]).all(0).nonzero().flatten().tolist()
    return Finding(
        "expert",
        f"the {int(rows.sum())} of {len(rows)} tokens that go to expert {' or '.join(map(str, experts))} are "
        f"off by {own:.2g}, and the others by {others:.2g}: that expert's weights or scales are wrong",
    )


def _exact_tie(scores: Tensor, positions: Tensor, chosen: int) -> Finding | None:
    """Finds that every row in error has a tie for its last expert. `scores` holds only those rows."""
    if scores.shape[1] == chosen:
        return None
    last, following = scores.topk(chosen + 1).values[:, -2:].T
    if not (last - following <= _TIED * last.abs()).all():
        return None
    first, second = best_experts(scores, chosen + 1)[0, -2:].tolist()
    return Finding(
        "routing_tie",
        f"only tokens whose last choice is an exact tie differ, as between experts {first} and {second} at "
        f"position {int(positions[0])}: the sides break ties in routing differently",
    )


def _weighted_otherwise(
    pairing: Pairing, place: OpLocation, wrong: Pair, followed: Mapping[int | None, Tensor]
) -> Finding | None:
    """Both sides' sums, fitted as weighted sums of the reference's experts.

    `followed` has, by layer, the scores that the reference went on with at every position.
    """
    assert pairing.chosen
    wrong = wrong.rows(wrong.positions < pairing.script.span(place["step"]).stop)
    scores = followed[place["layer"]]
    experts = best_experts(scores, pairing.chosen)
    only = (torch.full_like(scores, -_LEAD).scatter(1, ids, _LEAD) for ids in experts.split(1, dim=1))
    alone = [
        _steered_output(pairing, place, {**followed, place["layer"]: each})[wrong.positions] for each in only
    ]
    outputs = torch.stack(alone, dim=2).nan_to_num(0, 0, 0)  # [rows, hidden, chosen]
    inverse = torch.linalg.pinv(outputs)
    ours, theirs = ((inverse @ side[:, :, None])[:, :, 0] for side in wrong[:2])  # [rows, chosen]
    rebuilt, predicted = ((outputs @ weights[:, :, None])[:, :, 0] for weights in (ours, theirs))
    if not Pair(wrong.reference, rebuilt, wrong.positions).errors.max() < _REPRODUCED:
        return None
    fits = wrong.explained(predicted) >= EXPLAINS
    sizes = outputs.norm(dim=1) / wrong.reference.norm(dim=1, keepdim=True)
    experts = experts[wrong.positions]
    if (odd := _odd_expert(experts, ours * sizes, theirs * sizes)) is not None:
        expert, factor = odd
        found = f"the output of expert {expert} alone"
        if fits:
            return Finding("expert", f"{found} is scaled by {factor:z.2f}: its scales are wrong")
        if factor < _MOSTLY_KEPT:
            return Finding(
                "expert", f"{found} keeps {max(factor, 0):.0%} of the reference's: its weights are wrong"
            )
    if not fits:
        return None
    row = int(wrong.errors.argmax())
    ids, meant, used = (
        ", ".join(f"{value:.3g}" for value in each[row].tolist()) for each in (experts, ours, theirs)
    )
    return Finding(
        "routing_weights",
        f"each expert's output is right, but position {int(wrong.positions[row])} weighs the experts {ids} "
        f"by {used} in place of {meant}: the routing weights differ, as in their softmax, their "
        "normalization or a factor on them",
    )


def _odd_expert(experts: Tensor, ours: Tensor, theirs: Tensor) -> tuple[int, float] | None:
    """The only expert whose share of the sum differs, and its factor. Each argument is [rows, chosen]."""
    gaps = (theirs - ours).square()
    expert = int(torch.bincount(experts.flatten(), gaps.flatten()).argmax())
    own = experts == expert
    if own.all() or gaps[own].sum() < EXPLAINS * gaps.sum():
        return None
    factor = float((ours * theirs)[own].sum() / ours[own].square().sum())
    others = float((gaps[~own].sum() / ours[~own].square().sum()).sqrt())
    return (expert, factor) if others < abs(factor - 1) / 4 else None


def _steered_output(pairing: Pairing, place: OpLocation, steered: Mapping[int | None, Tensor]) -> Tensor:
    """The reference's rows at `place`, up to its step, where each layer's router gives these scores."""
    script, layer, outputs = pairing.script, place["layer"], []
    script = Script(script.tokens[: script.span(place["step"]).stop], script.prefilled)
    with Stepper(pairing.reference, script, pairing.ops, pairing.chunk) as reference:
        for _ in range(script.last_step + 1):
            output = reference.advance()
            while output:
                scores = steered.get(output.layer) if output.op == "router" else None
                if (output.op, output.layer) == ("experts", layer):
                    outputs.append(output.values)
                rows = slice(output.position, output.position + len(output.values))
                output = reference.advance(None if scores is None else scores[rows])
    return torch.cat(outputs).double()
