"""Tests for the faults that any op can have. Each fits one fault to the two sides' outputs, and gives a
finding only if that fault explains the error."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gates.modes.trace.metrics import row_errors
from gates.results.trace import Cause, CauseKind, OpLocation, place_name

EXPLAINS = 0.9
"""The share of the squared error that a fitted fault must account for."""
# A fit for each column needs more: where the rows' inputs are alike, so is their quantization error.
_EXPLAINS_BY_COLUMN = 0.97
_LEAST_ROWS_BY_COLUMN = 4
_FEW = 4
_BF16_STEP = 2.0**-7
_FP32_NOISE = 1e-5


class Finding(NamedTuple):
    """A fault that a test has found."""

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
    """The factor from 1/64 to 64 with the smallest misfit, searched on ever finer grids."""
    centre = 0.0
    for step in (1.0, 1 / 6, 1 / 36, 1 / 216):
        centre = min((centre + step * offset for offset in range(-6, 7)), key=lambda power: misfit(2**power))
    return 2**centre


class Pair(NamedTuple):
    """One op's outputs in float64, with a row for each position."""

    reference: Tensor
    candidate: Tensor
    positions: Tensor

    @property
    def errors(self) -> Tensor:
        return row_errors(self.reference, self.candidate)

    def rows(self, chosen: Tensor) -> "Pair":
        return Pair(*(tensor[chosen] for tensor in self))

    def at(self, positions: Tensor) -> "Pair":
        return self.rows(torch.isin(self.positions, positions))

    def explained(self, prediction: Tensor) -> float:
        """The share of the squared error that is gone if `prediction` takes the reference's place."""
        sizes = self.reference.norm(dim=1, keepdim=True).clamp(min=1e-30)
        left = ((self.candidate - prediction) / sizes).square().sum()
        return float(1 - left / ((self.candidate - self.reference) / sizes).square().sum())


def few_elements(pair: Pair) -> Finding | None:
    """Finds an error that is larger than rounding and lies almost wholly in one column or a few elements."""
    sizes = pair.reference.square().mean(1, keepdim=True).sqrt().clamp(min=1e-30)
    reference, gaps = pair.reference / sizes, (pair.candidate - pair.reference) / sizes
    in_bf16 = any(torch.equal(side.bfloat16().double(), side) for side in pair[:2])
    if not (gaps.abs() > (2 * _BF16_STEP if in_bf16 else _FP32_NOISE) * reference.abs().clamp(min=1)).any():
        return None
    energy = gaps.square()
    row, column = divmod(int(energy.argmax()), energy.shape[1])
    few = energy >= energy.flatten().topk(min(_FEW, energy.numel())).values[-1].clamp(min=energy.max() / 100)
    in_column = torch.zeros_like(few)
    in_column[:, column] = True
    for mask in (few, in_column):
        share, rest = energy[mask].sum() / energy.sum(), energy[~mask].sum() / reference[~mask].square().sum()
        # Noise gathers in a real model's few huge channels too, but there it is no larger for their size.
        if share < 0.95 or not energy[mask].sum() / reference[mask].square().sum() > 100 * rest:
            continue
        values = f"{pair.reference[row, column]:.6g} against {pair.candidate[row, column]:.6g}"
        if mask[:, column].sum() == mask.sum() > 1:
            found = f"only column {column} of {energy.shape[1]} is wrong ({values})"
            return Finding("few_elements", f"{found}: one row of the weights, or an index at a tensor's edge")
        found = f"the error lies in {int(mask.sum())} of the elements, the largest at position "
        found += f"{int(pair.positions[row])}, column {column} of {energy.shape[1]} ({values})"
        return Finding("few_elements", f"{found}: a stray write, or an index or mask at a tensor's edge")
    return None


def scaled_rows(pair: Pair, op: str, norm_input: Tensor | None) -> Finding | None:
    slopes = _slopes(pair.reference, pair.candidate, dim=1)
    if not pair.explained(slopes * pair.reference) >= EXPLAINS:
        return None
    slopes = slopes.flatten()
    low, high = float(slopes.min()), float(slopes.max())
    span = f"{low:.4g}" if f"{low:.3g}" == f"{high:.3g}" else f"{low:.4g} to {high:.4g}"
    found = f"each row keeps its direction but is scaled by {span}"
    if norm_input is not None and (change := _epsilon_change(slopes, norm_input.square().mean(1))):
        return Finding(
            "norm_epsilon",
            f"{found}, the more so the smaller its input: the norm's epsilon is "
            f"{'larger' if change > 0 else 'smaller'} by about {abs(change):.2g}",
        )
    if op.endswith("norm"):
        return Finding("scale", f"{found}: a scaling error in the norm's weight or epsilon")
    if op == "experts":
        return Finding("routing_weights", f"{found}: the routing weights differ, or all experts' scales")
    culprit = "the head" if op == "logits" else "this op, such as a missing or doubled factor"
    return Finding("scale", f"{found}: a scaling error in {culprit}")


def soft_cap(pair: Pair) -> Finding | None:
    """One side's logits are cap × tanh(the other's / cap). No mere factor may fit nearly as well."""
    scaled = _slopes(pair.reference, pair.candidate, dim=1) * pair.reference
    enough = (1 - EXPLAINS) * min((pair.candidate - each).square().sum() for each in (pair.reference, scaled))
    for side, capped, plain in (("candidate", *pair[1::-1]), ("reference", *pair[:2])):
        peak = float(capped.abs().max())

        def misfit(
            factor: float, capped: Tensor = capped, plain: Tensor = plain, peak: float = peak
        ) -> float:
            return float((capped - factor * peak * (plain / (factor * peak)).tanh()).square().sum())

        if misfit(factor := minimize(misfit)) < enough:
            return Finding("soft_cap", f"the {side} alone caps its logits softly, at {factor * peak:.3g}")
    return None


def _epsilon_change(slopes: Tensor, mean_squares: Tensor) -> float | None:
    """A changed epsilon gives 1 / slope² − 1 = change / (mean square + epsilon)."""
    if len(slopes) < 3 or not (slopes > 0).all():
        return None
    observed = slopes**-2 - 1
    curves = 1 / (mean_squares + torch.logspace(-12, -1, 45, dtype=torch.float64)[:, None])
    changes = curves @ observed / curves.square().sum(1)
    misfits = (observed - changes[:, None] * curves).square().sum(1)
    best = int(misfits.argmin())
    return (
        float(changes[best]) if misfits[best] < 0.25 * (observed - observed.mean()).square().sum() else None
    )


def unscaled(pair: Pair) -> Pair:
    """The pair with each row's common factor removed, such as a different activation function gives."""
    return pair._replace(reference=pair.reference * _slopes(pair.reference, pair.candidate, dim=1))


def column_share(pair: Pair) -> float:
    """How much of the error a factor for each column explains, beyond what so many free factors would."""
    rows = len(pair.reference)
    if rows < _LEAST_ROWS_BY_COLUMN:
        return 0.0
    return 1 - (1 - pair.explained(_column_slopes(pair) * pair.reference)) * rows / (rows - 1)


def scaled_columns(pair: Pair, op: str) -> Finding | None:
    if not column_share(pair) >= (EXPLAINS if op.endswith("norm") else _EXPLAINS_BY_COLUMN):
        return None
    slopes = _column_slopes(pair).flatten()
    off = ((slopes - 1).abs() > (slopes - 1).abs().max() / 20).nonzero().flatten()
    found = (
        f"{len(off)} of the columns {int(off[0])} to {int(off[-1])} have a factor of their own, from "
        f"{slopes[off].min():.3g} to {slopes[off].max():.3g}, the same for every token"
    )
    if op.endswith("norm"):
        return Finding("norm_weight", f"{found}: the norm's weight differs")
    return Finding("weight_scales", f"{found}: the scales of the weight's rows are wrong")


def shifted_columns(pair: Pair) -> Finding | None:
    if len(pair.reference) < _LEAST_ROWS_BY_COLUMN:
        return None
    shift = (pair.candidate - pair.reference).mean(0)
    # Were the rows all alike, any error would look like a shift.
    varies = (pair.reference - pair.reference.mean(0)).norm() > pair.reference.norm() / 4
    if not (varies and pair.explained(pair.reference + shift) >= _EXPLAINS_BY_COLUMN):
        return None
    size = shift.square().mean().sqrt()
    return Finding("bias", f"every token is off by one and the same vector (rms {size:.3g}): a bias differs")


def swapped_parts(pair: Pair, op: str, query_width: int | None) -> Finding | None:
    reference, width = pair.reference, pair.reference.shape[1]
    layouts = {}
    if op == "gate_up" and width % 2 == 0:
        layouts["gate and up are swapped"] = reference.roll(width // 2, dims=1)
        layouts["gate and up are interleaved"] = reference.unflatten(1, (2, -1)).mT.flatten(1)
        layouts["gate and up are not interleaved"] = reference.unflatten(1, (-1, 2)).mT.flatten(1)
    if op == "qkv" and query_width is not None and query_width < width:
        queries, rest = reference[:, :query_width], reference[:, query_width:]
        layouts["k and v are swapped"] = torch.cat((queries, rest.roll(rest.shape[1] // 2, dims=1)), dim=1)
    for layout, prediction in layouts.items():
        if pair.explained(prediction) >= EXPLAINS:
            return Finding("swapped_parts", f"the values are right but in other columns: {layout}")
    return None


def _column_slopes(pair: Pair) -> Tensor:
    sizes = pair.reference.norm(dim=1, keepdim=True).clamp(min=1e-30)
    return _slopes(pair.reference / sizes, pair.candidate / sizes, dim=0)


def _slopes(reference: Tensor, candidate: Tensor, dim: int) -> Tensor:
    """The slopes of the least-squares lines through zero."""
    fitted = (reference * candidate).sum(dim, keepdim=True) / reference.square().sum(dim, keepdim=True)
    return fitted.nan_to_num(1.0)
