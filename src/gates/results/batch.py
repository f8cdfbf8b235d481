"""The batch check in result.json."""

from typing import NotRequired

from typing_extensions import TypedDict

from gates.results.check import Check


class BatchSide(TypedDict):
    passed: bool
    bit_identical: bool
    invariant: bool
    """The engine promises identical bits, so that one differing bit fails."""
    relative_l2: float | None
    """The largest over rows and steps. None for a server, and where logits were not finite."""
    argmax_equal: bool
    sampler_equal: bool
    lengths: list[int]
    """Of the rows, before the first decode step."""
    steps: int
    graph_replays: int | None
    """None for an engine without graphs."""
    problems: list[str]
    differing: NotRequired[int]
    """For a server: the rows, of those in `lengths`, that give other tokens alone than among others."""


class BatchCheck(Check):
    bit_identical: bool
    """On both sides."""
    baseline: BatchSide
    candidate: BatchSide
