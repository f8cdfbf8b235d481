"""`mode=selfcheck`: one server against itself, with every check that needs no baseline."""

from typing import cast

from gates.common.errors import InputError
from gates.engines.server.remote import Remote
from gates.modes.gate.checks import artifact
from gates.modes.gate.checks.chat import chat_check
from gates.modes.gate.checks.paths import paths_check
from gates.modes.gate.checks.spec import Outcome
from gates.modes.gate.differences.server import server_differences
from gates.modes.gate.paths import PATHS
from gates.modes.gate.verdict import allowed_differences
from gates.results.result import Gates, Result, failures
from gates.settings.side import SideSettings
from gates.sides.job import Job
from gates.sides.result import build_result

BLIND_SPOT = (
    "A selfcheck cannot see damaged weights. For that, gate the server against the model with gate=release."
)


def run_selfcheck(job: Job) -> Result:
    settings, workload = job.settings, job.workload
    _require_one_server(job)
    server = cast(Remote, job.candidate.load())
    paths = paths_check(server, workload, settings.gate.allow, settings.policy.server.alone_prompts)
    differences = list(server_differences(job.model, job.prompts, {"candidate": server}))
    outcomes = {
        "paths": paths,
        "artifact": Outcome(artifact.artifact_check(differences, settings.gate, served=True)),
    }
    if settings.gate.chat.enabled and (
        chat := chat_check(job.model, job.prompts, settings, job.folder, server)
    ):
        outcomes["chat"] = chat
    server.finish()

    gates = cast(Gates, {name: each.check for name, each in outcomes.items()})
    failed = failures(gates)
    answered = [(index, each) for path in PATHS for index, each in server.paths[path].items()]
    return build_result(
        job,
        [server, server],
        "reject" if failed else "promote",
        " ".join(failed) or " ".join(each.check["summary"] for each in outcomes.values()),
        notes=[*(note for each in outcomes.values() for note in each.notes), BLIND_SPOT],
        warnings=list(allowed_differences(gates)),
        baseline=None,
        control=False,
        gates=gates,
        tokens_compared=sum(len(each.tokens) for _, each in answered),
        longest_context=max(len(workload.prompts[index]) + len(each.tokens) - 1 for index, each in answered),
    )


def _require_one_server(job: Job) -> None:
    settings = job.settings
    if settings.baseline != SideSettings():
        raise InputError("mode=selfcheck has no baseline. Remove it, or compare the two with mode=gate.")
    if settings.policy.server.record is not None:
        raise InputError("mode=selfcheck writes no recording. Remove policy.server.record, or use mode=gate.")
    artifact.CHECK.require(job)
