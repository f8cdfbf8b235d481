"""Tests for faults of rope and attention.

Attention is computed again from each side's own queries, keys and values. Where the size of a head is not
known, each size that the tensors allow is tried.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gates.checkpoint.spec import ModelSpec
from gates.formats.fp8_cache import Fp8Cache, cache_codes
from gates.modes.trace.patterns import EXPLAINS, Finding, Pair, minimize

_SAMPLED_ROWS = 6
_REPRODUCED = 0.02
"""The relative L2 within which 16-bit arithmetic leaves an attention that is computed rightly."""
_FP8_WEIGHTS = 0.04
"""The relative L2 that an fp8 cache adds by rounding the softmax's weights, which is not reproduced here."""
# With fewer heads to share it, an angle fitted to each pair would explain much of any error.
_LEAST_HEADS = 2


class Heads(NamedTuple):
    """The shape of a layer's attention heads."""

    size: int
    rotated: int
    """Rope turns this many of a head's first columns."""
    scale: float
    value_eps: float | None = None
    """Where each head's values are normed, that norm's epsilon."""


def heads_of(spec: ModelSpec | None, layer: int | None) -> Heads | None:
    if spec is None or layer is None or layer >= spec.layers:
        return None
    attention, eps = spec.attention[layer], spec.norm_eps if spec.value_norm else None
    return Heads(attention.head_dim, 2 * len(attention.rope.frequencies), attention.scale, eps)


def guessed_heads(width: int) -> list[Heads]:
    """The standard heads that queries and keys of this total width could have, the smallest first."""
    sizes = range(4, width // _LEAST_HEADS + 1, 2)
    return [Heads(size, size, size**-0.5) for size in sizes if width % size == 0]


def rope_fault(pair: Pair, known: Heads | None) -> Finding | None:
    width = pair.reference.shape[1]
    shapes = [known] if known and width % known.size == 0 else guessed_heads(width)
    for heads in shapes:
        for adjacent in (False, True):
            if finding := _other_angles(pair, heads, adjacent):
                return finding
    error = float(pair.errors.mean())
    for size in (heads.size for heads in shapes):
        ours, theirs = (side.unflatten(1, (-1, size)).norm(dim=2) for side in pair[:2])
        # Noise changes a head's length by about error / √size, which is never this little.
        if (theirs - ours).norm() / ours.norm() < 0.02 * error:
            return Finding(
                "rope_pairing",
                f"each head of {size} keeps its length, but its pairs do not: rope rotates other pairs, "
                "such as (2i, 2i + 1) in place of (i, i + half)",
            )
    return None


def _other_angles(pair: Pair, heads: Heads, adjacent: bool) -> Finding | None:
    ours, theirs = (_as_complex(side, heads, adjacent) for side in pair[:2])
    turns = (theirs * ours.conj()).sum(1, keepdim=True)  # [rows, 1, pairs]
    gain = float(theirs.norm() / ours.norm())
    error = (pair.candidate - pair.reference).square().sum()

    def explained(turn: Tensor) -> float:
        left = (theirs - gain * ours * turn.sgn()).abs().square().sum()
        return float(((theirs - ours).abs().square().sum() - left) / error)

    if not explained(turns) >= EXPLAINS:
        return None
    if explained(torch.ones_like(turns)) >= EXPLAINS:
        return Finding(
            "scale", f"the rotated part of each head is scaled by {gain:.3g}: rope's factor differs"
        )
    pairs = "every pair " + (
        "keeps its length but" if abs(gain - 1) < 0.01 else f"is scaled by {gain:.3g}, and"
    )
    common = turns.sum(0, keepdim=True)
    # The fastest pair turns by one radian a position, whatever the base.
    fastest = float(common[0, 0, 0].angle())
    if explained(common) >= EXPLAINS and abs(fastest) > 0.1:
        return Finding(
            "rope_position",
            f"{pairs} is turned by a fixed angle, the fastest by {fastest:+.2f} rad: "
            "rope is given a position that is off by a constant",
        )
    return Finding(
        "rope_base",
        f"{pairs} is turned by an angle that depends on the position: rope's "
        "frequencies differ (its base, or its scaling)",
    )


def _as_complex(rows: Tensor, heads: Heads, adjacent: bool) -> Tensor:
    """[rows, heads, pairs]"""
    part = rows.unflatten(1, (-1, heads.size))[:, :, : heads.rotated]
    real, imaginary = (part[..., 0::2], part[..., 1::2]) if adjacent else part.chunk(2, dim=2)
    return torch.complex(real, imaginary)


@dataclass(frozen=True)
class _Attention:
    """One side's tensors, with a row for every position."""

    queries: Tensor  # [positions, kv heads, group, size]
    keys: Tensor  # [positions, kv heads, size]
    values: Tensor  # [positions, kv heads, size]
    outputs: Tensor  # [positions, width]
    scale: float

    @classmethod
    def of(
        cls, qkv: Tensor, rope: Tensor, outputs: Tensor, heads: Heads, cache: Fp8Cache | None = None
    ) -> "_Attention":
        width, size = outputs.shape[1], heads.size
        keys = rope[:, width:].unflatten(1, (-1, size))
        queries = rope[:, :width].unflatten(1, (keys.shape[1], -1, size))
        values = qkv[:, rope.shape[1] :].unflatten(1, (-1, size))
        if heads.value_eps is not None:
            values = torch.rms_norm(values, [size], eps=heads.value_eps)
        if cache is not None:
            q, k, v = cache.scales(keys.shape[1], keys.device)[:, :, None]
            parts = (queries, q[:, None]), (keys, k), (values, v)
            queries, keys, values = (cache_codes(part, scale).double() * scale for part, scale in parts)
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
    wrong: Pair, qkv: Pair, rope: Pair, attention: Pair, cache: Fp8Cache | None, known: Heads | None
) -> Finding | None:
    """Finds why attention's output differs. The kind `noise` means that the error came with its inputs.

    `wrong` holds the rows in error, and the other pairs hold every position. `cache` is the
    candidate's, and `known` is what the model declares.
    """
    rows = wrong.positions[wrong.errors.topk(min(_SAMPLED_ROWS, len(wrong.positions))).indices].tolist()
    shape = _reference_shape(qkv, rope, attention, rows, known)
    if shape is None:
        return None
    heads, window = shape
    candidate = _Attention.of(qkv.candidate, rope.candidate, attention.candidate, heads, cache)
    misfit = candidate.misfit(rows, window)
    error = float(attention.errors[rows].square().mean())
    rounding = _FP8_WEIGHTS if cache else _REPRODUCED / 2
    if misfit < max((1 - EXPLAINS) * min(error, 1.0), rounding**2):
        return Finding("noise", "attention is right for its inputs")
    enough = (1 - EXPLAINS) * misfit
    found = "its queries, keys and values do not give its output"

    factor = minimize(lambda factor: candidate.misfit(rows, window, factor))
    if candidate.misfit(rows, window, factor) < enough:
        return Finding(
            "attention_scale",
            f"{found} unless the scores are scaled by {factor:.3g}: the attention scale differs",
        )
    plain = _Attention.of(
        qkv.candidate, rope.candidate, attention.candidate, heads._replace(value_eps=None), cache
    )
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
    possible = [known, *reversed(guessed_heads(width + key_width))]
    for heads in (each for each in possible if each and key_width % each.size == 0):
        reference = _Attention.of(qkv.reference, rope.reference, attention.reference, heads)
        window = reference.best_window(max(rows))
        if reference.misfit(rows, window) < _REPRODUCED**2:
            return heads, window
    return None
