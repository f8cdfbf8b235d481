"""Lets both sides generate, and compares their logits where a check or a flip needs them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from gates.common.progress import progress
from gates.compare.divergence import (
    Texts,
    add_margins,
    compared_steps,
    find_divergences,
    flipped,
    margins_from_comparison,
)
from gates.compare.logits import compare_pairs
from gates.engines.engine import slot_lengths
from gates.engines.protocols import Generated, Placement, Runner, Scorer
from gates.modes.gate.checks.peak import measuring_peak, rehearse, warm_up
from gates.modes.gate.checks.quality import noise_floor
from gates.modes.gate.judging import Outputs
from gates.results.quality import NoiseFloor
from gates.results.result import Gates, promotes
from gates.results.throughput import Memory
from gates.sides import coverage
from gates.sides.baseline_cache import baseline_generation
from gates.sides.baseline_tokens import StoredTokens
from gates.sides.coverage import recording_calls
from gates.sides.job import Job
from gates.sides.loading import Engines


@dataclass(frozen=True)
class Record:
    outputs: Outputs
    recalled: bool
    """An earlier run generated the baseline's tokens."""
    memories: Sequence[Memory]
    """Empty beside a server."""
    floor: NoiseFloor | None
    steps: list[int]
    """For each prompt, the steps that the deciding check compares."""
    ran: list[Placement]
    """The matrices that ran in the passes which that check is judged from."""


class Checked(NamedTuple):
    """All that a verdict is put together from."""

    runners: Sequence[Runner]
    record: Record
    gates: Gates
    notes: Sequence[str] = ()


def require_covered(job: Job, runners: Sequence[Runner], record: Record, gates: Gates) -> None:
    """Refuse a promotion that would vouch for something which never ran."""
    if promotes(gates):
        coverage.require_decode_compared(job, record.steps)
        baseline_ran = not record.recalled or job.settings.gate.logits_decide
        coverage.require_compared(job, runners, record.ran, baseline_ran=baseline_ran)


def record_sides(job: Job, engines: Engines, reference: Scorer | None, stored: StoredTokens | None) -> Record:
    gate = job.settings.gate
    for engine in engines:
        warm_up(engine)
    with recording_calls(engines) as ran:
        baseline, candidate, memories, recalled = _generate(job, engines, stored)
    texts = Texts(job.prompt_tokens, [each.tokens for each in baseline], job.text)
    divergences = find_divergences(baseline, candidate, texts)
    steps = compared_steps(baseline, divergences)

    comparison = floor = None
    if gate.logits_decide:
        with recording_calls(engines) as ran:
            comparison, floor = _compare(job, engines, reference, texts)
        steps = [len(tokens) for tokens in texts.sequences]
    elif gate.measure_quality or gate.noise_floor or gate.top_k.k:
        comparison, floor = _compare(job, engines, reference, texts)

    tie_margin = floor["margin"] if floor and floor["margin"] else gate.tie_margin
    if comparison is not None:
        margins_from_comparison(flipped(divergences), comparison, tie_margin)
    if unread := [flip for flip in flipped(divergences) if flip["margin"] is None]:
        with progress("Reading the margins", sum(flip["step"] + 1 for flip in unread)) as advance:
            add_margins(unread, engines, texts, job.settings.generation.batch_size, tie_margin, advance)
    outputs = Outputs(baseline, candidate, texts, divergences, comparison, tie_margin)
    return Record(outputs, recalled, memories, floor, steps, ran)


def _generate(
    job: Job, engines: Engines, stored: StoredTokens | None
) -> tuple[list[Generated], list[Generated], tuple[Memory, Memory], bool]:
    prompts, settings = job.prompt_tokens, job.settings.generation
    lengths, total = slot_lengths(prompts, settings), len(prompts) * settings.max_new_tokens
    with (
        progress("Generating with the baseline", total) as advance,
        measuring_peak(engines.baseline, lengths) as baseline_memory,
    ):
        baseline, recalled = (
            (stored.sequences, True) if stored else baseline_generation(job, engines.baseline, advance)
        )
        if recalled:
            rehearse(engines.baseline, prompts, settings)
    with (
        progress("Generating with the candidate", total) as advance,
        measuring_peak(engines.candidate, lengths) as candidate_memory,
    ):
        candidate = engines.candidate.generate(prompts, settings, job.model.end_tokens, advance)
    return baseline, candidate, (baseline_memory, candidate_memory), recalled


def _compare(
    job: Job, engines: Engines, reference: Scorer | None, texts: Texts
) -> tuple[pd.DataFrame, NoiseFloor | None]:
    pairs: list[tuple[Scorer, Scorer]] = [engines]
    if reference:
        pairs += [(reference, engine) for engine in engines]
    batch_size, top_k = job.settings.generation.batch_size, job.settings.gate.top_k.k or 1
    with progress("Comparing logits", sum(map(len, texts.sequences))) as advance:
        sides, *from_fp32 = compare_pairs(pairs, texts.prompts, texts.sequences, batch_size, top_k, advance)
    return sides, noise_floor(*from_fp32) if from_fp32 else None
