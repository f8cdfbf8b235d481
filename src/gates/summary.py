"""The parts of a gate run's result that are put together from several checks."""

from collections.abc import Sequence
from itertools import takewhile
from typing import cast

import pandas as pd

from gates.checks.quality import finite_steps
from gates.engine.generation import Generated
from gates.job import Job
from gates.results import Check, Divergence, Gates, PromptResult

_RESCORING_HEADS = {
    "certified_fp8": "that could still win",
    "refined_fp8": "with the 128 best scores",
}


def verdict_summary(gates: Gates, control: bool) -> str:
    deciding = [check for check in cast(dict[str, Check], gates).values() if check["decides"]]
    if failed := [check["summary"] for check in deciding if not check["passed"]]:
        return " ".join(failed)
    main = gates["tokens"] if gates["tokens"]["decides"] else gates["quality"]
    return f"{'Control run: the candidate is the baseline. ' if control else ''}{main['summary']}"


def first_not_finite(
    baseline: Sequence[Generated], candidate: Sequence[Generated], comparison: pd.DataFrame | None
) -> tuple[int, int] | None:
    """The prompt and step of logits that were not finite, on either side."""
    found = [
        (prompt, len(each.tokens))
        for side in (baseline, candidate)
        for prompt, each in enumerate(side)
        if not each.finite
    ]
    if comparison is not None:
        broken = comparison[~comparison.finite]
        found += zip(broken.prompt.tolist(), broken.step.tolist(), strict=True)
    return min(found, default=None)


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


def quality_notes(job: Job, gates: Gates) -> list[str]:
    head = job.candidate.policy.head
    if gates["quality"]["passed"] is not False or head not in _RESCORING_HEADS:
        return []
    return [
        f"The {head} head scores exactly only the rows {_RESCORING_HEADS[head]}. All other logits keep "
        "their FP8 error, and the quality figures count them: it is made for greedy tokens (gate=strict)."
    ]
