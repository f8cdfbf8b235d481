"""Faults of attention, found by computing it again from each side's own queries, keys and values."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gates.modes.trace.evidence import Pair
from gates.modes.trace.finding import EXPLAINS, Finding, minimize
from gates.modes.trace.heads import Heads, guessed_heads

_SAMPLED_ROWS = 6
_REPRODUCED = 0.02
"""The relative L2 within which 16-bit arithmetic leaves an attention that is computed rightly."""


@dataclass(frozen=True)
class _Attention:
    """One side's tensors, with a row for every position."""

    queries: Tensor  # [positions, kv heads, group, size]
    keys: Tensor  # [positions, kv heads, size]
    values: Tensor  # [positions, kv heads, size]
    outputs: Tensor  # [positions, width]
    scale: float

    @classmethod
    def of(cls, qkv: Tensor, rope: Tensor, outputs: Tensor, heads: Heads) -> "_Attention":
        width, size = outputs.shape[1], heads.size
        keys = rope[:, width:].unflatten(1, (-1, size))
        queries = rope[:, :width].unflatten(1, (keys.shape[1], -1, size))
        values = qkv[:, rope.shape[1] :].unflatten(1, (-1, size))
        if heads.value_eps is not None:
            values = torch.rms_norm(values, [size], eps=heads.value_eps)
        return cls(queries, keys, values, outputs, heads.scale)

    def scores(self, row: int, first: int, end: int) -> Tensor:
        return self.scale * torch.einsum("hgd,thd->hgt", self.queries[row], self.keys[first:end])

    def misfit(self, rows: list[int], window: int, factor: float = 1.0, lag: int = 0) -> float:
        """The mean squared relative error of the outputs. With `lag`, the newest positions go unseen."""
        total = 0.0
        for row in rows:
            first, end = max(row + 1 - window, 0), row + 1 - lag
            weights = (factor * self.scores(row, first, end)).softmax(2)
            expected = torch.einsum("hgt,thd->hgd", weights, self.values[first:end]).flatten()
            size = max(float(expected.square().sum()), float(self.outputs[row].square().sum()), 1e-300)
            total += float((self.outputs[row] - expected).square().sum()) / size
        return total / len(rows)

    def best_window(self, row: int) -> int:
        """The number of positions whose attention comes nearest to this row; all, if that is as near."""
        scores = self.scores(row, 0, row + 1).flip(2)
        weights = (scores - scores.amax(2, keepdim=True)).exp()
        sums = torch.einsum("hgt,thd->thgd", weights, self.values[: row + 1].flip(0)).cumsum(0)
        outputs = (sums / weights.cumsum(2).permute(2, 0, 1)[..., None]).flatten(1)
        misfits = (outputs - self.outputs[row]).norm(dim=1).nan_to_num(math.inf)
        return len(self.keys) if misfits[-1] <= 2 * misfits.min() else int(misfits.argmin()) + 1


def attention_fault(
    wrong: Pair, qkv: Pair, rope: Pair, attention: Pair, rounding: float, known: Heads | None
) -> Finding | None:
    """`wrong` holds the rows in error, and the others every position. `noise` means an inherited error.

    `rounding` is the relative L2 that the candidate's cache may add. `known` is what the model declares.
    """
    rows = wrong.positions[wrong.errors.topk(min(_SAMPLED_ROWS, len(wrong.positions))).indices].tolist()
    shape = _reference_shape(qkv, rope, attention, rows, known)
    if shape is None:
        return None
    heads, window = shape
    candidate = _Attention.of(qkv.candidate, rope.candidate, attention.candidate, heads)
    misfit = candidate.misfit(rows, window)
    error = float(attention.errors[rows].square().mean())
    if misfit < max((1 - EXPLAINS) * min(error, 1.0), (_REPRODUCED / 2) ** 2, rounding**2):
        return Finding("noise", "attention is right for its inputs")
    enough = (1 - EXPLAINS) * misfit
    found = "its queries, keys and values do not give its output"

    factor = minimize(lambda factor: candidate.misfit(rows, window, factor))
    if candidate.misfit(rows, window, factor) < enough:
        return Finding(
            "attention_scale",
            f"{found} unless the scores are scaled by {factor:.3g}: the attention scale differs",
        )
    plain = _Attention.of(qkv.candidate, rope.candidate, attention.candidate, heads._replace(value_eps=None))
    if plain.misfit(rows, window) < enough:
        return Finding(
            "norm_weight", f"{found} unless the values are left as they are: their norm is missing"
        )
    if candidate.misfit(rows, window, lag=1) < enough:
        return Finding(
            "cache", f"{found} unless the newest is left out: a cache slot or length is off by one"
        )
    own_window = candidate.best_window(max(rows))
    if candidate.misfit(rows, own_window) < enough:
        seen, meant = (f"the last {each}" if each <= max(rows) else "all" for each in (own_window, window))
        return Finding(
            "attention_window",
            f"{found} unless it sees {seen} positions, where the reference sees {meant}: the sliding window "
            "or the mask differs",
        )
    if (first := int(wrong.positions[0])) > 0:
        return Finding(
            "cache",
            f"it is right before position {first}, but from there {found} at any scale or window: it reads "
            "other keys or values, as from a wrong cache slot",
        )
    return Finding("cache", f"{found}, even at position 0: it reads a wrong cache slot, head or mask")


def _reference_shape(
    qkv: Pair, rope: Pair, attention: Pair, rows: list[int], known: Heads | None
) -> tuple[Heads, int] | None:
    """The heads and the window with which plain attention gives the reference's output, if any do."""
    width, key_width = attention.reference.shape[1], rope.reference.shape[1] - attention.reference.shape[1]
    complete = all(
        torch.equal(pair.positions, torch.arange(len(qkv.positions))) for pair in (qkv, rope, attention)
    )
    if not complete or key_width <= 0 or width % key_width or qkv.reference.shape[1] != width + 2 * key_width:
        return None
    for heads in (
        each
        for each in [known, *reversed(guessed_heads(width + key_width))]
        if each and key_width % each.size == 0
    ):
        reference = _Attention.of(qkv.reference, rope.reference, attention.reference, heads)
        window = reference.best_window(max(rows))
        if reference.misfit(rows, window) < _REPRODUCED**2:
            return heads, window
    return None
