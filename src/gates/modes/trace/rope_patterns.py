"""Faults of rope. The head's size is not given: it is the one at which a fault fits."""

import torch
from torch import Tensor

from gates.modes.trace.evidence import Pair
from gates.modes.trace.finding import EXPLAINS, Finding

# With fewer heads to share it, an angle fitted to each pair would explain much of any error.
_LEAST_HEADS = 2


def head_sizes(width: int) -> list[int]:
    return [size for size in range(4, width // _LEAST_HEADS + 1, 2) if width % size == 0]


def rope_fault(pair: Pair) -> Finding | None:
    sizes = head_sizes(pair.reference.shape[1])
    for size in sizes:
        for adjacent in (False, True):
            if finding := _other_angles(pair, size, adjacent):
                return finding
    error = float(pair.errors.mean())
    for size in sizes:
        ours, theirs = (side.unflatten(1, (-1, size)).norm(dim=2) for side in pair[:2])
        # Noise changes a head's length by about error / √size, which is never this little.
        if (theirs - ours).norm() / ours.norm() < 0.02 * error:
            return Finding(
                "rope_pairing",
                f"each head of {size} keeps its length, but its pairs do not: rope rotates other pairs, "
                "such as (2i, 2i + 1) in place of (i, i + half)",
            )
    return None


def _other_angles(pair: Pair, size: int, adjacent: bool) -> Finding | None:
    ours, theirs = (_as_complex(side, size, adjacent) for side in pair[:2])
    turns = (theirs * ours.conj()).sum(1, keepdim=True)  # [rows, 1, pairs]

    def explained(turn: Tensor) -> float:
        return float(
            1 - (theirs - ours * turn.sgn()).abs().square().sum() / (theirs - ours).abs().square().sum()
        )

    if not explained(turns) >= EXPLAINS:
        return None
    common = turns.sum(0, keepdim=True)
    # The fastest pair turns by one radian a position, whatever the base.
    fastest = float(common[0, 0, 0].angle())
    if explained(common) >= EXPLAINS and abs(fastest) > 0.1:
        return Finding(
            "rope_position",
            f"every pair keeps its length but is turned by a fixed angle, the fastest by {fastest:+.2f} rad: "
            "rope is given a position that is off by a constant",
        )
    return Finding(
        "rope_base",
        "every pair keeps its length but is turned by an angle that depends on the position: rope's "
        "frequencies differ (its base, or its scaling)",
    )


def _as_complex(rows: Tensor, size: int, adjacent: bool) -> Tensor:
    """[rows, heads, pairs]"""
    heads = rows.unflatten(1, (-1, size))
    real, imaginary = (heads[..., 0::2], heads[..., 1::2]) if adjacent else heads.chunk(2, dim=2)
    return torch.complex(real, imaginary)
