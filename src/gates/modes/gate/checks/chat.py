"""The chat check: a server answers at /v1/chat/completions as its users need."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from gates.checkpoint import Model
from gates.common.files import write_private
from gates.common.text import counted
from gates.engines.protocols import Runner
from gates.modes.gate.checks.spec import CheckSpec, Need, Outcome, judge_differences
from gates.modes.gate.observations import Observations
from gates.prompts import Prompt
from gates.results.chat import ChatCheck, ChatDifference
from gates.settings.run import Settings

if TYPE_CHECKING:
    from gates.chat.records import Difference, Report
    from gates.engines.server.remote import Remote


def chat_check(
    model: Model,
    prompts: Sequence[Prompt],
    settings: Settings,
    folder: Path,
    candidate: Runner,
    baseline: Runner | None = None,
    budget: float | None = None,
) -> Outcome | None:
    """None unless the candidate is a server or a recording. The bodies of curl commands go into `folder`.

    `budget` takes the place of the release gate's.
    """
    from gates.chat.judge import judge_chat, plan_for, probe_servers  # it imports transformers

    gate = settings.gate
    plan = plan_for(model, prompts, gate.chat, settings.generation)
    probe_servers(plan, candidate, baseline)  # a baseline that is being recorded needs this too
    if candidate.describe().server is None:
        return None
    server = cast("Remote", candidate)
    report = judge_chat(plan, model, server, baseline, budget or gate.release.max_mean_kl)
    differences: list[ChatDifference] = [
        {"name": each.name, "summary": each.summary, "command": _command(each, server, settings, folder)}
        for each in report.differences
    ]
    requests = len(server.findings.chat or ())
    judged = judge_differences(differences, gate.allow, _healthy(report, requests))
    check: ChatCheck = {
        "passed": judged["passed"],
        "decides": True,
        "summary": judged["summary"],
        "differences": differences,
        "allowed": judged["allowed"],
        "not_exercised": report.not_exercised,
        "requests": requests,
        "length_tried": report.length_tried,
        "statistics": report.statistics,
        "rates": report.rates,
    }
    return Outcome(check, _notes(report))


def _healthy(report: "Report", requests: int) -> str:
    if "the chat endpoint" in report.not_exercised:
        return "The server takes no chat request, and neither the run nor the baseline needs one."
    return f"The answers to {counted(requests, 'chat request')} show no fault."


def _notes(report: "Report") -> list[str]:
    tried = (
        [f"In chat, answers were tried up to {report.length_tried:,} tokens."] if report.length_tried else []
    )
    missed = [f"Not exercised in chat: {'; '.join(report.not_exercised)}."] if report.not_exercised else []
    return [" ".join(tried + missed)] if tried or missed else []


def _command(difference: "Difference", server: "Remote", settings: Settings, folder: Path) -> str | None:
    if difference.exchange is None:
        return None
    body = write_private(folder, f"chat-{difference.name}.json", json.dumps(difference.exchange.body) + "\n")
    url, given = shlex.quote(f"{server.server['url']}/v1/chat/completions"), settings.policy.server
    command = f"curl -N {url} -H Content-Type:application/json -d {shlex.quote(f'@{body}')}"
    if given.api_key_env:
        return f'{command} -H "Authorization: Bearer ${given.api_key_env}"'
    return f'{command} -u "$SERVER_USER:$SERVER_PASSWORD"' if "@" in (given.url or "") else command


def _judge(seen: Observations, decides: bool) -> Outcome | None:
    job, (baseline, candidate) = seen.job, seen.runners[:2]
    return (
        chat_check(
            job.model,
            job.usual_prompts,
            job.settings,
            job.folder,
            candidate,
            baseline,
            seen.budget if seen.incumbent else None,
        )
        if job.served
        else None
    )


CHECK = CheckSpec("chat", _judge, Need.RUNNERS, asked=lambda gate: gate.chat.enabled)
