"""The artifact check: the candidate differs from the baseline in nothing that the user has not accepted."""

from collections.abc import Iterator, Sequence

from gates.common.errors import require_one_of
from gates.results.artifact import NAMES, UNCHECKED, ArtifactCheck, ArtifactDifference
from gates.results.result import Result
from gates.settings.gate import GateSettings
from gates.sides.job import Job


def known_differences(job: Job) -> list[ArtifactDifference]:
    """Those that show before any weights load."""
    for name in job.settings.gate.allow:
        require_one_of("gate.allow", name, NAMES)
    if job.candidate.model is job.baseline.model:
        return list(job.candidate.model.serving_issues)
    from gates.sides.own_files import file_differences  # it imports transformers

    return [*file_differences(job), *job.candidate.model.serving_issues, *_rest_differences(job)]


def _rest_differences(job: Job) -> Iterator[ArtifactDifference]:
    baseline, candidate = (side.model for side in job.sides)
    if any(side.policy.remote for side in job.sides):
        return
    if baseline.rest_fingerprint() != candidate.rest_fingerprint():
        summary = (
            f"{candidate.name} differs from the baseline outside its text decoder, which no prompt runs."
        )
        yield {"name": UNCHECKED, "summary": summary}


def artifact_check(
    differences: Sequence[ArtifactDifference], gate: GateSettings, served: bool = False
) -> ArtifactCheck:
    tolerated = {*gate.allow, *([] if gate.name == "release" else [UNCHECKED])}
    stopping = [each for each in differences if each["name"] not in tolerated]
    if stopping:
        names = ",".join(dict.fromkeys([*gate.allow, *_names(stopping)]))
        remedy = f"To accept that, set 'gate.allow=[{names}]'."
        summary = " ".join([*(each["summary"] for each in stopping), remedy])
    elif differences:
        subject = "What is served passes" if served else "The candidate's own files pass"
        summary = f"{subject} with warnings: {', '.join(_names(differences))}."
    elif served:
        summary = "Texts and chats get the model's own ids, and generation ends where the model does."
    else:
        summary = "The candidate's own files behave like the baseline's."
    return {
        "passed": not stopping,
        "decides": True,
        "summary": summary,
        "differences": list(differences),
        "allowed": [name for name in _names(differences) if name in gate.allow],
    }


def add_artifact(result: Result, check: ArtifactCheck) -> None:
    """What does not reject is a warning, and a candidate with any difference is no control."""
    for each in check["differences"]:
        if each["name"] in check["allowed"]:
            result["warnings"].append(f"Allowed as {each['name']}: {each['summary']}")
        elif each["name"] == UNCHECKED:
            result["warnings"].append(each["summary"])
    result["control"] = result["control"] and not check["differences"]


def _names(differences: Sequence[ArtifactDifference]) -> list[str]:
    return list(dict.fromkeys(each["name"] for each in differences))
