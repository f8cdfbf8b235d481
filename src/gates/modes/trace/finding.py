"""What a test for one kind of fault gives."""

from typing import NamedTuple

from gates.results.trace import CauseKind

EXPLAINS = 0.9
"""The share of the squared error that a fitted fault must account for."""


class Finding(NamedTuple):
    kind: CauseKind
    text: str
    """Continues a sentence that has named the place."""
