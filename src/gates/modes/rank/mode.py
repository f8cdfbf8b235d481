"""`mode=rank`: take one part at a time from the candidate into the baseline, and measure what it costs."""

import dataclasses

from gates.common.errors import InputError
from gates.common.progress import progress
from gates.engines.engine import Engine
from gates.engines.protocols import Ability, Tokens
from gates.engines.swaps import Swaps
from gates.modes.rank.costs import rank_of, summary_of, warnings_of
from gates.modes.search.sensitivity import ANSWER_TOKENS, Prober
from gates.results.result import Result
from gates.sides import coverage
from gates.sides.account import build_result
from gates.sides.job import Job
from gates.sides.loading import load_engines


def run_rank(asked: Job) -> Result:
    _require_rankable(asked)
    job, chosen = _quantized_in_prefill(asked), _chosen(asked)
    prompts = [job.prompt_tokens[index] for index in chosen]
    lengths = sorted((len(prompt) + ANSWER_TOKENS for prompt in prompts), reverse=True)
    engines = load_engines(job, lengths[: job.settings.generation.batch_size])
    if job.baseline.arithmetic != job.candidate.arithmetic:
        coverage.require_applied(job, engines)
    answers = _answers(job, engines.baseline, prompts)

    swaps = Swaps(*engines)
    measured = {}
    with progress("Measuring each part", len(swaps.parts)) as advance:
        prober = Prober(swaps.host, prompts, answers, len(prompts))
        floor, whole = prober.rounding_floor(), prober.mean_kl(swaps.donor)
        for part, engine in swaps.parts.items():
            measured[part] = prober.mean_kl(engine)
            advance()
    rank = rank_of(measured, whole, floor, chosen, sum(map(len, answers)))

    in_prefill = "Despite prefill=bf16, each part read the prompt too, which adds to its cost."
    return build_result(
        job,
        engines,
        "ranked",
        summary_of(rank),
        notes=[in_prefill] if any(side.policy.prefill == "bf16" for side in asked.sides) else [],
        warnings=warnings_of(rank),
        control=asked.control,
        rank=rank,
        tokens_compared=rank["steps"],
    )


def _require_rankable(job: Job) -> None:
    for side in job.sides:
        side.require(Ability.PROBES, "mode=rank", "Rank a checkpoint in the native engine instead.")
    if job.baseline.device != job.candidate.device:
        raise InputError(
            f"mode=rank runs parts of both sides together, but they are on {job.baseline.device} and "
            f"{job.candidate.device}. Remove policy.device and baseline.device."
        )
    if job.settings.expect == "reject":
        raise InputError("mode=rank rejects nothing, so expect=reject could never be met. Remove it.")


def _quantized_in_prefill(job: Job) -> Job:
    """A probe is one prefill, so that must run what decode does."""
    baseline, candidate = (
        dataclasses.replace(side, policy=dataclasses.replace(side.policy, prefill="same"))
        for side in job.sides
    )
    return dataclasses.replace(job, baseline=baseline, candidate=candidate)


def _chosen(job: Job) -> list[int]:
    settings, total = job.settings.rank, len(job.prompts)
    if settings.prompt is None:
        count = min(settings.probe_prompts, total)
        return [place * total // count for place in range(count)]
    if settings.prompt >= total:
        raise InputError(f"rank.prompt={settings.prompt} is past the last prompt. Give 0 to {total - 1}.")
    return [settings.prompt]


def _answers(job: Job, baseline: Engine, prompts: Tokens) -> list[list[int]]:
    steps = min(job.settings.generation.max_new_tokens, ANSWER_TOKENS)
    settings = dataclasses.replace(job.settings.generation, max_new_tokens=steps)
    with progress("Generating with the baseline", len(prompts) * steps) as advance:
        generated = baseline.generate(prompts, settings, job.model.end_tokens, advance)
    if not all(each.finite for each in generated):
        raise InputError(
            "The baseline's own logits are not finite, so no KL can be measured from them. "
            "Find the op with mode=trace, or choose another baseline."
        )
    # The baseline may have chosen a row of padding that the candidate lacks.
    return [[token if token < job.vocab_size else 0 for token in each.tokens] for each in generated]
