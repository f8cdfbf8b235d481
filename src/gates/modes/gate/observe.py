"""Loads the sides, lets them generate, and compares their scores where a check or a flip needs them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import pandas as pd

from gates.common.errors import InputError
from gates.common.progress import progress
from gates.compare.divergence import (
    Texts,
    add_margins,
    compared_steps,
    find_divergences,
    flipped,
    margins_from_comparison,
    margins_from_scores,
)
from gates.compare.logits import compare_pairs, noise_floor
from gates.compare.top_k import bound_of, compare_tops, scorer_of, tops_along
from gates.engines.engine import Engine, all_invariant
from gates.engines.protocols import Ability, Advance, Generated, Runner, Scored, Scorer, Tokens, Top
from gates.modes.gate.checks import batch
from gates.modes.gate.generating import Generation, generate_apart, generate_together
from gates.modes.gate.observations import Observations, Outputs, SideRecord
from gates.modes.gate.paths import own_noise
from gates.modes.gate.timing import engine_schedule
from gates.results.artifact import ArtifactDifference
from gates.results.quality import NoiseFloor
from gates.results.result import Divergence
from gates.settings.side import SideSettings
from gates.sides import coverage
from gates.sides.baseline_cache import BaselineCache
from gates.sides.job import Job
from gates.sides.loading import batch_width, load_runners
from gates.sides.logits_cache import Logits
from gates.sides.tokens_file import TOKENS_FILE
from gates.sides.workload import Workload

if TYPE_CHECKING:
    from gates.engines.server.live import LiveServer


def require_observable(job: Job, scores: bool) -> None:
    gate = job.settings.gate
    if gate.noise_floor:
        job.require(Ability.LOGITS, "gate.noise_floor")
    if job.baseline.policy.remote and (gate.baseline_tokens or gate.save_baseline_tokens):
        raise InputError(
            "A file of baseline tokens holds the tokens of weights that run here. Keep a server's with "
            "baseline.server.record=FILE, and read them with baseline.recording=FILE."
        )
    if gate.save_baseline_tokens is not None:
        TOKENS_FILE.require_writable(gate.save_baseline_tokens)
    if scores and all(side.policy.recording for side in job.sides):
        raise InputError(
            "Neither of two recordings can score the other's tokens, so there is no KL between them. "
            "Use gate=strict, or run one side."
        )


def observe(
    job: Job, scores: bool, stored: list[Generated] | None, differences: Sequence[ArtifactDifference]
) -> Observations:
    """`scores` asks for a teacher-forced comparison. `stored` stands in for the baseline's generation."""
    gate = job.settings.gate
    runners, reference = _load(job)
    width = batch_width(job, runners)
    if all_invariant(runners) and gate.teacher_forced and not reference:
        generation = generate_together(job, runners, width)
    else:
        generation = generate_apart(job, runners, width, stored)
    records, comparison, ran = generation.records, generation.comparison, generation.ran
    baseline, candidate = (record.sequences for record in records)
    texts = Texts(job.prompt_tokens, [each.tokens for each in baseline], job.text, job.model.end_tokens)
    divergences = find_divergences(baseline, candidate, texts)
    # One side scores the other's tokens, so a recording must lead. A server leads where it can, since only
    # generation goes through its decode path.
    leader = int(job.candidate.policy.remote and not job.baseline.policy.recording)
    texts = replace(texts, sequences=[each.tokens for each in records[leader].sequences])

    floor, tops, recalled = None, None, False
    if scores and comparison is None:
        with coverage.recording_calls(runners) as scored:
            if job.served:
                tops = _tops(records, leader, texts, job.workload)
                comparison = compare_tops(*tops, texts.end_tokens)
            else:
                comparison, floor, recalled = _compare(job, records, reference, texts, width)
        if gate.teacher_forced:  # the routes of the candidate's own pass were not those of these steps
            first, second = (record._replace(routes=None) for record in records)
            records, ran = (first._replace(recalled=first.recalled or recalled), second), scored
    steps = compared_steps(baseline, divergences)
    if comparison is not None and gate.teacher_forced:
        steps = comparison.prompt.value_counts().reindex(range(len(steps)), fill_value=0).tolist()
    if gate.rule.by_answers:  # all of an answer counts, also after it has left the baseline's
        steps = [len(each.tokens) for each in candidate]

    tie_margin = floor["margin"] if floor and floor["margin"] else gate.tie_margin
    bound, noise = bound_of(runners), 0.0
    if gate.teacher_forced and leader and job.baseline.policy.remote:
        # The baseline has scored in prefill only the answers that differ from its own.
        share = sum(count for count, each in zip(steps, divergences, strict=True) if each) / max(
            1, sum(steps)
        )
        noise = share * own_noise(cast("LiveServer", runners[0]), job.workload, baseline)
    outputs = Outputs(baseline, candidate, texts, divergences, comparison, tie_margin, bound, noise, tops)
    if not gate.rule.by_answers:  # a replay up to each flip would explain nothing that decides
        _read_margins(outputs, generation, leader, job.workload.at_batch(width))
    return Observations(gate, outputs, job, records, steps, ran, differences, floor)


def _load(job: Job) -> tuple[list[Runner], Engine | None]:
    """The sides' runners, and the fp32 reference if the noise floor is asked for."""
    gate, workload = job.settings.gate, job.workload
    sessions = [workload.slot_lengths]
    for side in (side for side in job.sides if not side.policy.remote):
        sessions.append([len(row) + batch.STEPS for row in batch.rows_for(job, side)])
    if gate.throughput.enabled and not job.served:
        schedule = engine_schedule(gate.throughput, workload, job.sides)
        sessions.append([schedule.length] * max(schedule.batches))
    references = []
    if gate.noise_floor:  # It rounds what the checkpoint declares, unless the baseline is told not to.
        inputs, cache = job.baseline.policy.activations, job.baseline.policy.kv_cache
        stored = SideSettings(
            activations=inputs if inputs == "bf16" else "stored",
            kv_cache=cache if cache == "bf16" else "stored",
        )
        references.append(replace(job.baseline.in_transformers(stored), name="fp32 reference"))
    runners = load_runners(job, max(sessions, key=sum), references)
    coverage.require_applied(job, runners)
    return runners, references[0].engine() if references else None


@dataclass(frozen=True, eq=False)
class _CachedScorer:
    engine: Engine
    logits: Logits

    def score(self, prompts: Tokens, sequences: Tokens, batch_size: int) -> Iterator[Scored]:
        return self.engine.score(prompts, sequences, batch_size, self.logits.through)


def _compare(
    job: Job, records: Sequence[SideRecord], reference: Scorer | None, texts: Texts, width: int
) -> tuple[pd.DataFrame, NoiseFloor | None, bool]:
    """By all logits, which both sides must give. It also says whether the baseline's came from the cache."""
    if reference:
        width = job.settings.generation.batch_size  # transformers is not batch-invariant
    top_k = job.settings.gate.top_k.k or 1
    with (
        progress("Comparing logits", sum(map(len, texts.sequences))) as advance,
        BaselineCache.of(job).logits(width, texts.sequences) as logits,
    ):
        baseline, candidate = _CachedScorer(records[0].engine, logits), records[1].engine
        pairs: list[tuple[Scorer, Scorer]] = [(baseline, candidate)]
        if reference:
            pairs += [(reference, baseline), (reference, candidate)]
        sides, *from_fp32 = compare_pairs(
            pairs, texts.prompts, texts.sequences, width, top_k, advance, texts.end_tokens
        )
    return sides, noise_floor(*from_fp32) if from_fp32 else None, logits.recalled


def _tops(
    records: Sequence[SideRecord], leader: int, texts: Texts, workload: Workload
) -> tuple[list[Top], list[Top]]:
    follower = records[1 - leader]
    score = scorer_of(follower.runner, workload.settings.batch_size)
    if not leader and follower.side.policy.remote:  # a candidate is judged by its decode, as users get it
        server = cast("LiveServer", follower.runner)

        def score(prompts: Tokens, sequences: Tokens, _: Sequence[Top], advance: Advance) -> list[Top]:
            return server.decode_along(prompts, sequences, workload.settings, workload.end_tokens, advance)

    generations = [record.sequences for record in records]
    return tops_along(generations, leader, score, texts, follower.side.name)


def _read_margins(outputs: Outputs, generation: Generation, leader: int, workload: Workload) -> None:
    """Give each flip its margins, from what is known already, or else from a replay up to the flip."""
    flips, tie_margin, records = flipped(outputs.divergences), outputs.tie_margin, generation.records
    if outputs.comparison is not None:
        margins_from_comparison(flips, outputs.comparison, tie_margin)
    # These win: a server scores in prefill, where it may prefer another token than it did in decode.
    margins_from_scores(flips, generation.scores, tie_margin)
    unread: list[Divergence] = [flip for flip in flips if flip["margin"] is None]
    if unread and outputs.bound is None:
        engines = [record.engine for record in records]
        with progress("Reading the margins", sum(flip["step"] + 1 for flip in unread)) as advance:
            add_margins(unread, engines, outputs.texts, workload.settings.batch_size, tie_margin, advance)
    elif unread and outputs.comparison is None and not records[1 - leader].side.policy.recording:
        ends = {flip["prompt"]: flip["step"] + 1 for flip in unread}
        shared = [tokens[: ends.get(prompt, 0)] for prompt, tokens in enumerate(outputs.texts.sequences)]
        replayed = _tops(records, leader, replace(outputs.texts, sequences=shared), workload)
        margins_from_comparison(unread, compare_tops(*replayed, outputs.texts.end_tokens), tie_margin)
