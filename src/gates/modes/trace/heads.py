"""A layer's heads, as its model declares them or as a tensor's width allows."""

from typing import NamedTuple

from gates.checkpoint.spec import ModelSpec

# With fewer heads to share it, an angle fitted to each pair would explain much of any error.
_LEAST_HEADS = 2


class Heads(NamedTuple):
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
    """The plain ones that queries and keys of this width could have, the smallest first."""
    sizes = range(4, width // _LEAST_HEADS + 1, 2)
    return [Heads(size, size, size**-0.5) for size in sizes if width % size == 0]
