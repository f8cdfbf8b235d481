"""The `rank` section of result.json."""

from typing_extensions import TypedDict

from gates.results.check import Plotted


class RankedPart(TypedDict):
    """One part of the candidate, alone in the baseline."""

    role: str
    """A matrix's role, a norm, `kv_cache`, `embedding` or `head`."""
    layer: int | None
    """None outside the layers."""
    mean_kl: Plotted | None
    """With the rounding floor still in it. None where logits were not finite."""
    cost: Plotted | None
    """What `mean_kl` has above the floor."""


class RoleCost(TypedDict):
    role: str
    cost: Plotted | None
    """The sum over its parts. None where one of them has none."""


class LayerCost(TypedDict):
    layer: int
    cost: Plotted | None


class Rank(TypedDict):
    """Each list has the costliest first."""

    prompts: list[int]
    """Indices into the input."""
    steps: int
    rounding_floor: Plotted
    """The mean KL that any change of bits brings."""
    mean_kl: Plotted | None
    """The whole candidate's, on the same steps."""
    parts: list[RankedPart]
    """Those in which the sides differ."""
    by_role: list[RoleCost]
    by_layer: list[LayerCost]
