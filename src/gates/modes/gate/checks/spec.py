"""How a check declares itself to the pipeline."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, TypeVar

from gates.modes.gate.observations import Evidence
from gates.results.artifact import ArtifactCheck, ArtifactDifference
from gates.results.check import Check
from gates.settings.gate import GATES, GateSettings
from gates.sides.job import Job

Seen = TypeVar("Seen", bound=Evidence)


class Need(Flag):
    """What must be observed for a check."""

    TOKENS = auto()
    """Both sides' greedy generations."""
    SCORES = auto()
    """Both sides' logits or logprobs along the same tokens."""
    RUNNERS = auto()
    """The loaded sides, which the check drives itself."""


class Outcome(NamedTuple):
    check: Check
    notes: Sequence[str] = ()
    """Sentences to stand beside the verdict."""
    sections: Mapping[str, Any] = MappingProxyType({})
    """Further keys for the top level of the result."""


@dataclass(frozen=True)
class CheckSpec(Generic[Seen]):
    name: str
    """Its key under `gates` in result.json."""
    judge: Callable[[Seen, bool], Outcome | None]
    """Called with what was observed, and with whether it decides. None if it does not apply to the sides."""
    needs: Need
    decides: Collection[str] = tuple(GATES)
    """The gates under which its failure rejects."""
    asked: Callable[[GateSettings], bool] = lambda gate: True
    """Whether these settings run it."""
    require: Callable[[Job], None] = lambda job: None
    """Raises `InputError` if it cannot run on this job. It is called before any weights load."""
    placeholder: Mapping[str, Any] | None = None
    """The keys that result.json has under its name even where it did not run."""
    needs_ids: bool = True
    """It does not apply where a side gives only the text of its answers."""


def judge_differences(
    differences: Sequence[ArtifactDifference], allow: Sequence[str], healthy: str
) -> ArtifactCheck:
    """A check that passes if `gate.allow` names every difference. `healthy` is its summary with none."""
    names = list(dict.fromkeys(each["name"] for each in differences))
    stopping = [each for each in differences if each["name"] not in allow]
    if stopping:
        wanted = ",".join(dict.fromkeys([*allow, *(each["name"] for each in stopping)]))
        remedy = f"To accept that, set 'gate.allow=[{wanted}]'."
        summary = " ".join([*(each["summary"] for each in stopping), remedy])
    else:
        summary = f"It passes with warnings: {', '.join(names)}." if differences else healthy
    return {
        "passed": not stopping,
        "decides": True,
        "summary": summary,
        "differences": list(differences),
        "allowed": [name for name in names if name in allow],
    }
