"""What all checks in result.json share."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

SideName = Literal["baseline", "candidate"]
FlipKind = Literal["near_tie", "damage"]
Bytes = Annotated[int, Field(ge=0, lt=2**53)]
Plotted = Annotated[float, Field(gt=-1e100, lt=1e100)]  # beyond any run, and within what a chart can draw
SIDES: tuple[SideName, SideName] = ("baseline", "candidate")


class Check(TypedDict):
    """What every entry of `gates` holds."""

    passed: bool
    decides: bool
    """The verdict rests on it. The others are for information."""
    summary: str
    """One line with the outcome, which names the cause of a failure."""


def is_inconclusive(gates: Mapping[str, Any]) -> bool:
    """Some deciding check had too little evidence, and none rejects."""
    failed = [check for check in gates.values() if check["decides"] and not check["passed"]]
    return bool(failed) and all(check.get("inconclusive") for check in failed)
