"""Faults of rope. Where the head's size is not known, it is the one at which a fault fits."""

import torch
from torch import Tensor

from gates.modes.trace.evidence import Pair
from gates.modes.trace.finding import EXPLAINS, Finding
from gates.modes.trace.heads import Heads, guessed_heads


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
