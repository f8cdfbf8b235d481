"""A gate in which a side is a server or a recording, and so gives only its likeliest tokens."""

import math
from collections.abc import Sequence
from functools import partial

import pandas as pd

from gates.common.errors import InputError
from gates.common.progress import progress
from gates.compare.divergence import (
    Texts,
    compared_steps,
    find_divergences,
    flipped,
    margins_from_comparison,
    margins_from_scores,
)
from gates.compare.top_k import compare_tops, worst_ratio
from gates.engines.engine import Engine, slot_lengths
from gates.engines.protocols import ABSENT, Generated, Runner, Tokens, Top
from gates.engines.server.remote import Remote
from gates.modes.gate.checks import batch
from gates.modes.gate.checks.artifact import artifact_check
from gates.modes.gate.checks.served_artifact import served_differences
from gates.modes.gate.checks.served_batch import served_batch_side
from gates.modes.gate.checks.served_throughput import require_measurable, served_throughput
from gates.modes.gate.judging import Bound, Outputs, judge_outputs
from gates.modes.gate.local import batch_rows
from gates.modes.gate.recording import Checked, Record, require_covered
from gates.results.artifact import ArtifactDifference
from gates.results.batch import BatchCheck
from gates.results.result import Gates
from gates.sides import coverage
from gates.sides.baseline_cache import baseline_generation
from gates.sides.coverage import recording_calls
from gates.sides.job import Job
from gates.sides.loading import require_memory
from gates.sides.side import Side
from gates.sides.tokens_file import StoredTokens


def require_servable(job: Job) -> None:
    gate = job.settings.gate
    require_measurable(job)
    if job.baseline.policy.remote and (gate.baseline_tokens or gate.save_baseline_tokens):
        raise InputError(
            "A file of baseline tokens holds the tokens of weights that run here. Keep a server's with "
            "baseline.server.record=FILE, and read them with baseline.recording=FILE."
        )
    if all(side.policy.recording for side in job.sides) and (gate.logits_decide or gate.measure_quality):
        raise InputError(
            "Neither of two recordings can score the other's tokens, so there is no KL between them. "
            "Use gate=strict, or run one side."
        )


def check_served(job: Job, stored: StoredTokens | None, differences: list[ArtifactDifference]) -> Checked:
    """`differences` are those that showed before loading."""
    gate = job.settings.gate
    # Servers first, so that a wrong URL costs no loading.
    remotes = {side.name: _connect(side) for side in job.sides if side.policy.remote}
    local = [side for side in job.sides if not side.policy.remote]
    require_memory(job, local, slot_lengths(job.prompt_tokens, job.settings.generation))
    runners: list[Runner] = [remotes.get(side.name) or side.load() for side in job.sides]
    if local:
        coverage.require_applied(job, runners)
    record = _record(job, runners, stored)

    judged = judge_outputs(record.outputs, gate)
    gates: Gates = {"tokens": judged["tokens"], "batch": _check_batch(job, runners, record.outputs), **judged}
    for side in job.sides:
        if remote := remotes.get(side.name):
            held_against = remotes.get("baseline") if side is job.candidate else None
            differences = [*differences, *served_differences(job, side, remote, held_against)]
    gates["artifact"] = artifact_check(differences, gate, served=True)
    require_covered(job, runners, record, gates)
    gates["throughput"] = served_throughput(job, runners)
    if job.baseline.policy.recording and job.candidate.policy.server.url and gate.logits_decide:
        remotes["candidate"].notes.append(
            "Where the candidate's tokens part from the recording's, it scores the rest, mostly in prefill. "
            "So KL sees less of a fault in its decode than it would if the candidate were the recording."
        )
    for remote in remotes.values():
        remote.finish()
    return Checked(runners, record, gates)


def _connect(side: Side) -> Remote:
    remote = side.load()
    assert isinstance(remote, Remote)
    return remote


def _check_batch(job: Job, runners: Sequence[Runner], outputs: Outputs) -> BatchCheck:
    checked = []
    for side, runner, generated in zip(
        job.sides, runners, (outputs.baseline, outputs.candidate), strict=True
    ):
        if isinstance(runner, Remote):
            checked.append(served_batch_side(job, runner, generated))
        else:
            assert isinstance(runner, Engine)
            checked.append(batch.batch_side(runner, batch_rows(job, side), job.model.context))
    excused = [side.name for side in job.sides if side.policy.remote and job.settings.gate.name == "release"]
    return batch.batch_check(checked[0], checked[1], excused)


def _record(job: Job, runners: Sequence[Runner], stored: StoredTokens | None) -> Record:
    gate = job.settings.gate
    with recording_calls(runners) as ran:
        baseline, candidate, recalled = _generate(job, runners, stored)
    texts = Texts(job.prompt_tokens, [each.tokens for each in baseline], job.text)
    divergences = find_divergences(baseline, candidate, texts)
    steps, flips = compared_steps(baseline, divergences), flipped(divergences)

    # The other side scores the leader's tokens, so a recording must lead. A server leads where it can, since
    # only generation goes through its decode path.
    leader = int(job.candidate.policy.remote and not job.baseline.policy.recording)
    generations, comparison = (baseline, candidate), None
    led = [each.tokens for each in generations[leader]]
    if gate.logits_decide or gate.measure_quality:
        with recording_calls(runners) as scored:
            comparison = flip_steps = _compare(job, runners, generations, leader, led)
        texts = Texts(job.prompt_tokens, led, job.text)
        if gate.logits_decide:
            steps, ran = (
                comparison.prompt.value_counts().reindex(range(len(led)), fill_value=0).tolist(),
                scored,
            )
    else:
        ends = {flip["prompt"]: flip["step"] + 1 for flip in flips}
        shared = [tokens[: ends.get(prompt, 0)] for prompt, tokens in enumerate(led)]
        flip_steps = _compare(job, runners, generations, leader, shared)
    margins_from_comparison(flips, flip_steps, gate.tie_margin)
    # A server scores in prefill, where it may prefer another token than it did in decode.
    margins_from_scores(flips, [partial(_logprobs, each) for each in generations], gate.tie_margin)

    k = min(server["top_k"] for runner in runners if (server := runner.describe().server))
    bound = Bound(k, worst_ratio(k))
    outputs = Outputs(baseline, candidate, texts, divergences, comparison, gate.tie_margin, bound)
    return Record(outputs, recalled, (), None, steps, ran)


def _generate(
    job: Job, runners: Sequence[Runner], stored: StoredTokens | None
) -> tuple[list[Generated], list[Generated], bool]:
    prompts, settings = job.prompt_tokens, job.settings.generation
    total = len(prompts) * settings.max_new_tokens
    with progress("Generating with the baseline", total) as advance:
        baseline, recalled = (
            (stored.sequences, True) if stored else baseline_generation(job, runners[0], advance)
        )
    with progress("Generating with the candidate", total) as advance:
        return baseline, runners[1].generate(prompts, settings, job.model.end_tokens, advance), recalled


def _compare(
    job: Job,
    runners: Sequence[Runner],
    generations: Sequence[list[Generated]],
    leader: int,
    sequences: Tokens,
) -> pd.DataFrame:
    """Along `sequences`, with each of which the leader's own begins."""
    follower, all_prompts = 1 - leader, job.prompt_tokens
    wanted, known = (list(map(_known, generations[side], sequences)) for side in (leader, follower))
    led, scored = [top for top in wanted if top is not None], []
    if unknown := [prompt for prompt, top in enumerate(known) if top is None]:
        prompts, asked = ([each[prompt] for prompt in unknown] for each in (all_prompts, sequences))
        ids, batch_size = [led[prompt] for prompt in unknown], job.settings.generation.batch_size
        with progress(f"Scoring with the {job.sides[follower].name}", sum(map(len, asked))) as advance:
            scored = runners[follower].score_top(prompts, asked, batch_size, ids, advance)
    if not leader and job.candidate.policy.remote:
        scored = [
            _with_decoded(top, generations[1][i], sequences[i])
            for i, top in zip(unknown, scored, strict=True)
        ]
    asked_for = iter(scored)
    followed = [top or next(asked_for) for top in known]
    return compare_tops(followed, led) if leader else compare_tops(led, followed)


def _with_decoded(scored: Top, generated: Generated, tokens: Sequence[int]) -> Top:
    """With what its own decode gave, for as long as that had the history of `tokens`."""
    assert generated.top is not None
    same = [own == led for own, led in zip(generated.tokens, tokens, strict=False)]
    steps, width = len(same) if all(same) else same.index(False) + 1, generated.top.ids.shape[1]
    for part, own, absent in zip(scored, generated.top, (ABSENT, -math.inf), strict=True):
        part[:steps, :width], part[:steps, width:] = own[:steps], absent
    return scored


def _logprobs(generations: Sequence[Generated], prompt: int, step: int) -> dict[int, float]:
    top = generations[prompt].top
    return dict(zip(top.ids[step].tolist(), top.logprobs[step].tolist(), strict=True)) if top else {}


def _known(generated: Generated, tokens: Sequence[int]) -> Top | None:
    """What it gave before each of `tokens`, if its own generation had that history."""
    same_history = (
        len(generated.tokens) >= len(tokens) and generated.tokens[: len(tokens)][:-1] == tokens[:-1]
    )
    if generated.top is None or not same_history:
        return None
    return Top(*(part[: len(tokens)] for part in generated.top))
