"""The artifact check: the candidate differs from the baseline in nothing that the user has not accepted."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

from gates.checkpoint.safetensors.folder import lost_draft_modules
from gates.common.errors import InputError, require_one_of
from gates.modes.gate.checks.spec import CheckSpec, Need, Outcome, judge_differences
from gates.modes.gate.differences.experts import compare_experts
from gates.modes.gate.differences.float16 import float16_differences
from gates.modes.gate.differences.token_rows import row_differences
from gates.modes.gate.observations import Observations
from gates.results.artifact import NAMES, ArtifactCheck, ArtifactDifference
from gates.settings.gate import GateSettings
from gates.sides.job import Job

if TYPE_CHECKING:
    from gates.engines.server.remote import Remote


def file_differences(job: Job) -> list[ArtifactDifference]:
    """The differences that show before any weights load."""
    baseline, candidate = (side.model for side in job.sides)
    unread: list[ArtifactDifference] = [
        {"name": "unread_requests", "summary": sentence}
        for each in job.prompts[:1]
        for sentence in each.unread
    ]
    if candidate is baseline:
        return [*candidate.serving_issues, *unread]
    from gates.sides import own_files  # it imports transformers

    found = [*own_files.file_differences(job), *candidate.serving_issues, *unread]
    if not job.candidate.policy.remote and baseline.rest_fingerprint() != candidate.rest_fingerprint():
        summary = (
            f"{candidate.name} differs from the baseline outside its text decoder, which no prompt runs."
        )
        found.append({"name": "towers", "summary": summary})
    if not job.candidate.policy.remote and (lost := lost_draft_modules(baseline, candidate)):
        summary = (
            f"{candidate.name} lacks or no longer declares {min(lost)}, of the baseline's drafting head. "
            "Speculative decoding with it would fail or gain nothing. Copy those tensors from the baseline."
        )
        found.append({"name": "mtp", "summary": summary})
    return found


def artifact_check(
    differences: Sequence[ArtifactDifference], gate: GateSettings, served: bool = False
) -> ArtifactCheck:
    healthy = "The candidate's own files behave like the baseline's."
    if served:
        healthy = "Texts and chats get the model's own ids, and generation ends where the model does."
    return judge_differences(differences, gate.allow, healthy)


def _judge(seen: Observations, decides: bool) -> Outcome | None:
    if seen.job.without_ids:
        judged = seen.file_differences or not seen.job.candidate.policy.remote
        return Outcome(artifact_check(seen.file_differences, seen.gate)) if judged else None
    if seen.job.served:
        return Outcome(artifact_check([*seen.file_differences, *_of_servers(seen)], seen.gate, served=True))
    baseline, candidate = seen.records
    experts = compare_experts(seen)
    overflows = float16_differences(baseline, candidate, seen.outputs.texts)
    rows = row_differences(baseline, candidate, seen.outputs.texts)
    check = artifact_check([*seen.file_differences, *overflows, *rows, *experts.differences], seen.gate)
    if experts.routing is None:
        return Outcome(check)
    return Outcome(check, [experts.routing["summary"]], {"routing": experts.routing})


def _of_servers(seen: Observations) -> Iterator[ArtifactDifference]:
    from gates.modes.gate.differences.server import server_differences  # it imports transformers

    servers = {
        each.side.name: cast("Remote", each.runner) for each in seen.records if each.side.policy.remote
    }
    return server_differences(seen.job.model, seen.job.prompts, servers)


def _require(job: Job) -> None:
    for name in job.settings.gate.allow:
        if name == "unchecked":
            raise InputError(
                "gate.allow=[unchecked] would accept many unrelated things, so each has its own name. Remove "
                f"it, and the run names those that it finds. The names are: {', '.join(NAMES)}."
            )
        require_one_of("gate.allow", name, NAMES)


CHECK = CheckSpec("artifact", _judge, Need.TOKENS | Need.RUNNERS, require=_require, needs_ids=False)
