"""Puts a gate run's result together from its record and its checks."""

from collections.abc import Sequence
from itertools import takewhile
from typing import cast

import pandas as pd

from gates.compare.quality import finite_steps
from gates.compare.tokens import flipped
from gates.engines.generation import Generated
from gates.modes.gate.explanation import explain
from gates.modes.gate.record import Record
from gates.results.result import Check, Divergence, Gates, PromptResult, Result, promotes, quality_of
from gates.sides.job import Engines, Job

_RESCORING_HEADS = {
    "certified_fp8": "that could still win",
    "refined_fp8": "with the 128 best scores",
}


def gate_result(job: Job, engines: Engines, record: Record, gates: Gates, arguments: Sequence[str]) -> Result:
    gate = job.settings.gate
    main = gates["tokens"] if gate.name == "strict" else gates["quality"]
    if promotes(gates):
        label = "Control run: the candidate is the baseline. " if job.control else ""
        result = job.result("promote", label + main["summary"], engines)
    else:
        checks = cast(dict[str, Check], gates).values()
        failures = [check["summary"] for check in checks if check["decides"] and not check["passed"]]
        result = job.result("reject", " ".join(failures), engines)

    result["gates"] = gates
    result["tokens_compared"] = sum(record.steps)
    result["prompts"] = prompt_results(
        job, record.baseline.sequences, record.candidate.sequences, record.divergences, record.comparison
    )
    result["baseline"]["cached"] = not record.baseline.generated and gate.baseline_tokens is None
    result["notes"] += _notes(job, record, gates)
    if record.floor:
        result["noise_floor"] = record.floor
    if not main["passed"] or record.broken_at:
        quality = quality_of(result) if gate.name == "quality" else None
        flips = quality["flips"] if quality else flipped(record.divergences)
        measured = bool(record.floor and record.floor["margin"])
        explanation = explain(flips, record.broken_at, record.tie_margin, measured, job.settings, arguments)
        if explanation:
            result["explanation"] = explanation
    return result


def prompt_results(
    job: Job,
    baseline: Sequence[Generated],
    candidate: Sequence[Generated],
    divergences: Sequence[Divergence | None],
    comparison: pd.DataFrame | None,
) -> list[PromptResult]:
    results: list[PromptResult] = []
    for prompt, first, second, divergence in zip(job.prompts, baseline, candidate, divergences, strict=True):
        texts = [job.text(first.tokens), job.text(second.tokens)]
        shared = job.text(first.tokens[: divergence["step"]]) if divergence else texts[0]
        results.append(
            {
                "prompt_tokens": prompt.tokens,
                "baseline_tokens": first.tokens,
                "candidate_tokens": second.tokens,
                "text": prompt.text,
                # The sides can part inside a character that takes several tokens.
                "shared_text": _common_start([shared, *texts]),
                "baseline_text": texts[0],
                "candidate_text": texts[1],
                "divergence": divergence,
            }
        )
    if comparison is not None:
        by_prompt = finite_steps(comparison).groupby("prompt").kl.mean().to_dict()
        for index, result in enumerate(results):
            result["mean_kl"] = by_prompt.get(index)
    return results


def _common_start(texts: Sequence[str]) -> str:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))
    return "".join(column[0] for column in columns)


def _notes(job: Job, record: Record, gates: Gates) -> list[str]:
    notes = []
    if gates["quality"]["passed"] is False and (head := job.candidate.policy.head) in _RESCORING_HEADS:
        notes.append(
            f"The {head} head scores exactly only the rows {_RESCORING_HEADS[head]}. All other logits keep "
            "their FP8 error, and the quality figures count them: it is made for greedy tokens (gate=strict)."
        )
    if record.floor and record.floor["margin"] == 0:
        notes.append("The baseline runs in fp32 itself, so it has no noise to class flips by.")
    if job.settings.gate.baseline_tokens and any(
        (flip["margin"] or 0) < 0 for flip in flipped(record.divergences)
    ):
        notes.append(
            "Run here, the baseline also departs from the stored tokens (a margin below 0), so look at what "
            "changed in the code, the libraries or the machine."
        )
    return notes
