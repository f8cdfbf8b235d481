"""Each prompt with what both sides made of it, as a result holds them."""

from collections.abc import Sequence
from itertools import takewhile

import pandas as pd

from gates.compare.logits import finite_steps
from gates.engines.protocols import Generated
from gates.results.result import Divergence, PromptResult
from gates.sides.job import Job


def transcripts(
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
