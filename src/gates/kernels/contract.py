"""What the kernels and their plain-torch twins agree on."""

from typing import NamedTuple

import torch
from torch import Tensor

PAGE = 16
QUERIES, KEYS, VALUES = range(3)
SMALLEST_FACTOR = 2.0**-50
LARGEST_FACTOR = 2.0**50


class Sequences(NamedTuple):
    """Whose the rows of a pass of prefill are: consecutive tokens of one sequence, then of the next."""

    sizes: tuple[int, ...]
    bounds: Tensor  # [sequences + 1] int32: the first row of each, and the number of rows


class Batch(NamedTuple):
    """The rows of one pass. Without `sequences` it is decode, and each is the next token of its own."""

    tokens: Tensor  # [rows] int64
    positions: Tensor  # [rows] int32
    tables: Tensor  # int32 page numbers: [rows, pages], or [1, pages] for a single sequence
    sequences: Sequences | None = None


class LayerCache(NamedTuple):
    keys: Tensor  # [pages, kv_heads, PAGE, head_dim] bf16, or E4M3 with `scales`
    values: Tensor
    scales: Tensor | None = None  # [3, kv_heads] fp32: of queries, keys and values

    def scale(self, part: int) -> Tensor | None:
        return None if self.scales is None else self.scales[part]


class Rotation(NamedTuple):
    """What happens to queries and keys between their projection and the attention."""

    cos: Tensor  # [positions, pairs] fp32. What a head has beyond those pairs is not rotated
    sin: Tensor
    q_norm: Tensor | None  # [head_dim] fp32
    k_norm: Tensor | None
    eps: float
    value_norm: bool = False


class Routing(NamedTuple):
    """How a row's scores become its experts and their weights."""

    chosen: int
    normalized: bool
    """The softmax is over the chosen experts alone, and not over all."""
    gains: Tensor | None  # [experts] fp32: a factor on each one's weight


class Groups(NamedTuple):
    """A route's choices, sorted by expert. Choice `row × chosen + rank` is that row's expert of that rank."""

    choices: Tensor  # [rows × chosen] int32
    spans: Tensor
    """[room, 4] int32: an expert, its start in `choices`, its count, the number of groups. Then zeros."""
    size: int
    """The most choices in a group."""


class Route(NamedTuple):
    """The experts that each row takes: the best first, and the lowest id on a tie."""

    experts: Tensor  # [rows, chosen] int32
    weights: Tensor  # [rows, chosen] fp32
    groups: Groups | None = None
    """On a GPU."""


def guard_factor(factor: Tensor) -> Tensor:
    """Raise a factor of an error bound to cover underflow, and to infinity where a sum might overflow."""
    return torch.where(factor < LARGEST_FACTOR, factor + SMALLEST_FACTOR, torch.inf)
