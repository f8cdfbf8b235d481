"""One run among those of a sweep or a merge."""

from dataclasses import dataclass
from pathlib import Path

from gates.results.result import Result


@dataclass(frozen=True)
class Job:
    name: str
    """What tells it from the others: its overrides, or its CI cell."""
    folder: Path
    result: Result
