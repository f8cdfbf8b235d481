"""The check of the candidate's own files in result.json."""

from typing_extensions import TypedDict

from gates.results.check import Check

UNCHECKED = "unchecked"
"""The name of what could not be compared. It is a warning, and bars a promotion under `gate=release`."""


class ArtifactDifference(TypedDict):
    """Something besides the logits of the run's prompts that can change what users get."""

    name: str
    """What `gate.allow` calls it, such as `chat_template`."""
    summary: str
    """One sentence, with both values."""


class ArtifactCheck(Check):
    differences: list[ArtifactDifference]
    allowed: list[str]
    """The names among them that `gate.allow` accepts."""
