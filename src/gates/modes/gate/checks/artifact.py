"""The artifact check: the candidate differs from the baseline in nothing that the user has not accepted."""

from collections.abc import Sequence

from gates.results.artifact import UNCHECKED, ArtifactCheck, ArtifactDifference
from gates.settings.gate import GateSettings


def artifact_check(differences: Sequence[ArtifactDifference], gate: GateSettings) -> ArtifactCheck:
    tolerated = {*gate.allow, *([] if gate.name == "release" else [UNCHECKED])}
    stopping = [each for each in differences if each["name"] not in tolerated]
    names = ",".join(dict.fromkeys(each["name"] for each in stopping))
    summary = " ".join(
        [*(each["summary"] for each in stopping), f"If that is meant, add gate.allow=[{names}]."]
    )
    return {
        "passed": not stopping,
        "decides": True,
        "summary": summary if stopping else "The candidate's own files behave like the baseline's.",
        "differences": list(differences),
        "allowed": list(dict.fromkeys(each["name"] for each in differences if each["name"] in gate.allow)),
    }
