"""The `routing` section of result.json. A choice is the set of experts that one token takes in one layer."""

from typing_extensions import TypedDict

from gates.results.check import Plotted


class LayerRouting(TypedDict):
    layer: int
    reached: int
    differing_share: Plotted | None


class Routing(TypedDict):
    """Both sides read the prompts and the baseline's tokens, up to the last compared step."""

    experts: int
    """Over all layers."""
    reached: int
    """Those of the candidate on which a compared step depends."""
    judged_by_weights: int
    """Those of the others that are not the baseline's."""
    choices: int
    """0 where a family's choices cannot be read. No expert then counts as reached."""
    differing: int
    differing_share: float | None
    by_layer: list[LayerRouting]
    summary: str
