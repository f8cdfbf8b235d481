"""Puts a gate run's result together from its record and its checks."""

from collections.abc import Sequence

from gates.compare.divergence import flipped, transcripts
from gates.engines.protocols import Runner
from gates.formats.registry import HEAD_ONLY
from gates.modes.gate.explanation import explain
from gates.modes.gate.judging import failures
from gates.modes.gate.recording import Record
from gates.results.result import Gates, Result, promotes
from gates.settings.gate import QualityLimits
from gates.sides.account import account
from gates.sides.job import Job


def gate_result(job: Job, runners: Sequence[Runner], record: Record, gates: Gates) -> Result:
    gate, outputs = job.settings.gate, record.outputs
    release = gates.get("release")
    main = release or (gates["quality"] if gate.logits_decide else gates["tokens"])
    if promotes(gates):
        control = job.control and not gates["artifact"]["differences"]
        label = "Control run: the candidate is the baseline. " if control else ""
        result = account(job, runners, "promote", label + main["summary"])
    else:
        result = account(job, runners, "reject", " ".join(failures(gates)))

    result["gates"] = gates
    result["tokens_compared"] = sum(record.steps)
    depths = zip(outputs.texts.prompts, record.steps, strict=True)
    result["longest_context"] = max((len(prompt) + steps - 1 for prompt, steps in depths if steps), default=0)
    result["prompts"] = transcripts(
        job, outputs.baseline, outputs.candidate, outputs.divergences, outputs.comparison
    )
    result["baseline"]["cached"] = record.recalled and not job.stored_baseline
    result["notes"] += _notes(job, record, gates)
    if record.floor:
        result["noise_floor"] = record.floor
    if explanation := explain(job, gates, outputs, measured=bool(record.floor and record.floor["margin"])):
        result["explanation"] = explanation
    return result


def _notes(job: Job, record: Record, gates: Gates) -> list[str]:
    notes, head = [], job.candidate.policy.head
    if gates["quality"]["passed"] is False and head in HEAD_ONLY and (rows := HEAD_ONLY[head].exact_rows):
        notes.append(
            f"The {head} head scores exactly only the rows {rows}. All other logits keep "
            "their FP8 error, and the quality figures count them: it is made for greedy tokens (gate=strict)."
        )
    if "release" in gates and job.settings.gate.quality != QualityLimits():
        notes.append("The limits under gate.quality were not applied: set gate.release.max_mean_kl instead.")
    if record.floor and record.floor["margin"] == 0:
        notes.append("The baseline runs in fp32 itself, so it has no noise to class flips by.")
    if job.stored_baseline and any((flip["margin"] or 0) < 0 for flip in flipped(record.outputs.divergences)):
        notes.append(
            "Run here, the baseline also departs from the stored tokens (a margin below 0), so look at what "
            "changed in the code, the libraries or the machine."
        )
    return notes
