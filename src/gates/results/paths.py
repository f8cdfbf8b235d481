"""The check of a server's paths in result.json."""

from typing import Literal

from typing_extensions import TypedDict

from gates.results.artifact import ArtifactCheck
from gates.results.check import Plotted

PathName = Literal["alone", "under_load", "from_cache"]


class PathFigures(TypedDict):
    name: PathName
    passed: bool
    inconclusive: bool
    prompts: int
    mean_kl: Plotted | None
    """None where its logprobs were not finite."""
    interval: list[float] | None
    """[low, high] at 95%."""
    summary: str


class PathsCheck(ArtifactCheck):
    inconclusive: bool
    reference: Literal["baseline", "own_scoring"]
    """What each path's answers are held against."""
    max_mean_kl: Plotted
    paths: list[PathFigures]
    cached_tokens: int | None
    """The prompt tokens that the cache's path took from the cache. None where the server does not tell."""
