"""Gives a gate run its verdict, and builds its result."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from gates.compare.divergence import flipped, transcripts
from gates.engines.protocols import Generated
from gates.export.advice import plugin_commands
from gates.formats.registry import HEAD_ONLY
from gates.modes.gate.checks import asked_checks, gates_of
from gates.modes.gate.checks.artifact import artifact_check
from gates.modes.gate.checks.spec import Outcome
from gates.modes.gate.explanation import explain
from gates.modes.gate.incumbent import incumbent_result
from gates.modes.gate.observations import Observations
from gates.modes.gate.paths import OWN_LIMIT
from gates.results.artifact import ArtifactCheck, ArtifactDifference
from gates.results.result import Gates, Result, failures, promotes
from gates.results.throughput import ThroughputCheck
from gates.sides.job import Job
from gates.sides.result import build_result

_NO_IDS = "Not run: a side gives no token ids."


def gate_result(seen: Observations, outcomes: Mapping[str, Outcome], notes: Sequence[str]) -> Result:
    job, outputs, gates = (
        seen.job,
        seen.outputs,
        gates_of(outcomes, _NO_IDS if seen.job.without_ids else None),
    )
    differences = [each for check in _with_differences(gates) for each in check["differences"]]
    control = job.control and not differences
    sections: dict[str, Any] = {
        key: value for each in outcomes.values() for key, value in each.sections.items()
    }
    if seen.noise_floor:
        sections["noise_floor"] = seen.noise_floor
    if seen.incumbent:
        timed = cast(ThroughputCheck, gates["throughput"])
        sections["incumbent"] = incumbent_result(seen.incumbent, timed, job.candidate)

    if promoted := promotes(gates):
        label = "Control run: the candidate is the baseline. " if control else ""
        summary = label + outcomes[seen.gate.rule.main].check["summary"]
        if commands := plugin_commands(job):
            sections["plugin"] = commands
    elif other := [
        each for each in differences if each["name"] == "model" and "model" not in seen.gate.allow
    ]:
        summary = other[0]["summary"]  # another model's tokens and logits are no damage to explain
    else:
        summary = " ".join(failures(gates))
        if explanation := explain(job, gates, outputs, bool(seen.noise_floor and seen.noise_floor["margin"])):
            sections["explanation"] = explanation

    prompts = transcripts(
        job.prompts, job.text, outputs.baseline, outputs.candidate, outputs.divergences, outputs.comparison
    )
    baseline, candidate = seen.records
    for prompt, reply in zip(prompts, baseline.replies, strict=False):
        prompt["baseline_text"] = reply.content
    for prompt, reply in zip(prompts, candidate.replies, strict=False):
        prompt["candidate_text"] = reply.content
    depths = zip(outputs.texts.prompts, seen.steps, strict=True)
    return build_result(
        job,
        seen.runners,
        "promote" if promoted else "reject",
        summary,
        notes=[*_notes(seen, gates), *(note for each in outcomes.values() for note in each.notes), *notes],
        warnings=list(allowed_differences(gates)),
        baseline_cached=seen.records[0].recalled and not job.stored_baseline,
        control=control,
        gates=gates,
        tokens_compared=sum(seen.steps),
        longest_context=max((len(prompt) + steps - 1 for prompt, steps in depths if steps), default=0),
        prompts=prompts,
        **sections,
    )


def early_rejection(job: Job, differences: Sequence[ArtifactDifference]) -> Result | None:
    """The rejection of a candidate by its files alone, before any weights load. None if the run goes on."""
    gate = job.settings.gate
    # Unequal fused parts reject only after the run, whose figures show whether a new export is worthwhile.
    at_once = [each for each in differences if each["name"] not in ("fused_scales", "fused_schemes")]
    if artifact_check(at_once, gate)["passed"]:
        return None
    check, unanswered = artifact_check(differences, gate), [Generated()] * len(job.prompts)
    gates = gates_of({"artifact": Outcome(check)}, "Not run: the candidate's files reject it.")
    unsaved = f"{gate.save_baseline_tokens} was not written, as the baseline did not run."
    return build_result(
        job,
        None,
        "reject",
        check["summary"],
        notes=[] if gate.save_baseline_tokens is None else [unsaved],
        warnings=list(allowed_differences(gates)),
        control=False,
        gates=gates,
        tokens_compared=0,
        prompts=transcripts(job.prompts, job.text, unanswered, unanswered, [None] * len(unanswered), None),
    )


def _with_differences(gates: Gates) -> list[ArtifactCheck]:
    return [check for check in cast(dict[str, ArtifactCheck], gates).values() if "differences" in check]


def allowed_differences(gates: Gates) -> Iterator[str]:
    """A warning for each difference that the user has allowed."""
    for check in _with_differences(gates):
        for each in check["differences"]:
            if each["name"] in check["allowed"]:
                yield f"Allowed as {each['name']}: {each['summary']}"


def _notes(seen: Observations, gates: Gates) -> Iterator[str]:
    job = seen.job
    if seen.noise_floor and seen.noise_floor["margin"] == 0:
        yield "The baseline runs in fp32 itself, so it has no noise to class flips by."
    if job.stored_baseline and any((flip["margin"] or 0) < 0 for flip in flipped(seen.outputs.divergences)):
        yield (
            "Run here, the baseline also departs from the stored tokens (a margin below 0), so look at what "
            "changed in the code, the libraries or the machine."
        )
    head = job.candidate.policy.head
    if gates["quality"]["passed"] is False and head in HEAD_ONLY and (rows := HEAD_ONLY[head].exact_rows):
        yield (
            f"The {head} head scores exactly only the rows {rows}. All other logits keep "
            "their FP8 error, and the quality figures count them: it is made for greedy tokens (gate=strict)."
        )
    if job.without_ids:
        skipped = ", ".join(
            check.name for check in asked_checks(seen.gate) if check.name not in gates or check.needs_ids
        )
        yield f"Only the answers were judged. These checks need token ids, and do not apply: {skipped}."
    elif job.candidate.policy.remote and not seen.gate.chat.enabled:
        yield "With gate.chat.enabled=false, the chat endpoint and the sampler were not judged."
    if (noise := seen.outputs.baseline_noise) > OWN_LIMIT:
        yield (
            f"The baseline's server is a mean KL of {noise:.3g} from its own scoring, and at most "
            f"{OWN_LIMIT:g} is allowed for. Look at it with mode=selfcheck."
        )
