"""Observes the sides of a run in which one gives no token ids. Each only answers the tasks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from gates.common.commands import override_key
from gates.common.errors import InputError
from gates.common.hashing import digest
from gates.common.progress import progress
from gates.compare.divergence import Texts
from gates.engines.protocols import Generated, Runner
from gates.modes.gate.observations import Observations, Outputs, SideRecord
from gates.results.artifact import ArtifactDifference
from gates.sides import coverage
from gates.sides.baseline_cache import BaselineCache
from gates.sides.job import Job
from gates.sides.loading import load_runners
from gates.sides.side import Side
from gates.sides.sweep_memory import sweep_memory

if TYPE_CHECKING:
    from gates.engines.text.endpoint import Endpoint

_CHOOSES_THE_MODEL = ("model", "model.path", "baseline.checkpoint", "experiment")
_HARMLESS = {"temperature": 0, "top_p": 1, "tool_choice": "auto"}
"""The fields of a request, with the values at which a server answers as weights do here."""


def require_answerable(job: Job) -> None:
    """Raises `InputError` for a prompt that cannot be sent, or that the sides would not be asked alike."""
    servers = sum(side.policy.server.url is not None for side in job.sides)
    for request in (prompt.request for prompt in job.prompts if servers):
        if request.chat_request() is None:
            raise InputError(
                f"{request.where} is token ids or a text with no chat template, and under gate=tasks a "
                "server is asked in chat. Give it as text or messages, and leave prompts.chat on."
            )
        own = [key for key, value in request.parameters.items() if value != _HARMLESS.get(key)]
        if servers == 1 and (own := [key for key in own if key != "seed"]):
            raise InputError(
                f"{request.where} sets {own[0]}, which only a running server applies, so the sides would be "
                "asked differently. Remove it, or make both sides servers."
            )
    keys = list(map(override_key, job.arguments))
    chosen = not keys or any(key in _CHOOSES_THE_MODEL or key.startswith("-") for key in keys)
    if job.candidate.policy.server.url and not job.baseline.policy.remote and not chosen:
        raise InputError(
            f"The baseline would be the default model, {job.model.name}, and a chat endpoint cannot show "
            "that it serves the same one. Set baseline.server.url, or name the original with model.path."
        )


def observe_answers(job: Job, differences: Sequence[ArtifactDifference]) -> Observations:
    runners = load_runners(job, job.workload.slot_lengths if job.prompts else [])
    coverage.require_applied(job, runners)
    with coverage.recording_calls(runners) as ran:
        baseline, candidate = (_answering(job, *each) for each in zip(job.sides, runners, strict=True))
    logged = None
    if job.candidate.policy.scores is not None:
        from gates.tasks.harness import pair_samples  # it imports the HTTP client

        with progress("Reading the samples"):
            logged, found = pair_samples(*job.sides, job.settings.gate.tasks)
        differences = [*differences, *found]
    texts = Texts(job.prompt_tokens, [], job.text, job.model.end_tokens)
    outputs = Outputs(baseline.sequences, candidate.sequences, texts, [None] * len(job.prompts), None, 0.0)
    steps = [len(each.tokens) for each in candidate.sequences]
    records = baseline, candidate
    return Observations(job.settings.gate, outputs, job, records, steps, ran, differences, None, logged)


def _answering(job: Job, side: Side, runner: Runner) -> SideRecord:
    if side.policy.scores is not None:
        return SideRecord(side, runner, [])
    if side.policy.server.url is not None:
        return _asked(job, side, cast("Endpoint", runner))
    if side is job.baseline:
        sequences, recalled = BaselineCache.of(job).generate(runner)
        return SideRecord(side, runner, sequences, recalled=recalled)
    return SideRecord(side, runner, job.workload.run(runner.generate, "Generating with the candidate"))


def _asked(job: Job, side: Side, endpoint: "Endpoint") -> SideRecord:
    """A sweep asks its baseline once. No later run reuses the replies, as a URL's model can change."""
    requests, settings = [prompt.request for prompt in job.prompts], job.settings.generation
    key = digest(repr((side.policy.server, settings, requests)))
    held = sweep_memory(key) if side is job.baseline and job.settings.gate.cache_baseline else None
    held = {} if held is None else held
    if not (recalled := key in held):
        with progress(f"Asking the {side.name}", len(requests)) as advance:
            held[key] = endpoint.answer(requests, settings, advance)
    return SideRecord(side, endpoint, [Generated()] * len(requests), replies=held[key], recalled=recalled)
