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
    margins_from_scores,
)
from gates.compare.logits import compare_pairs
from gates.engines.protocols import Placement, Runner, Scorer
from gates.engines.route_log import RouteLog
from gates.modes.gate.checks.peak import warm_up
from gates.modes.gate.checks.quality import noise_floor
from gates.modes.gate.generating import generate_apart, generate_together
from gates.modes.gate.judging import Outputs
from gates.results.quality import NoiseFloor
from gates.results.result import Gates, promotes
from gates.results.routing import Routing
from gates.results.throughput import Memory
from gates.sides import coverage
from gates.sides.coverage import recording_calls
from gates.sides.job import Job
from gates.sides.loading import Engines
from gates.sides.tokens_file import StoredTokens
from gates.sides.width import batch_width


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
    problems: Sequence[Sequence[str]] = ((), ())
    """For each side, what its generation adds to the batch check."""
    logs: Sequence[RouteLog | None] = (None, None)
    """For each side, its experts in the compared steps, where they were kept."""


class Checked(NamedTuple):
    """All that a verdict is put together from."""

    runners: Sequence[Runner]
    record: Record
    gates: Gates
    notes: Sequence[str] = ()
    routing: Routing | None = None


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
    invariant = all(engine.invariant for engine in engines)
    width = batch_width(job, engines)
    comparison = floor = None
    if invariant and gate.logits_decide and not reference:
        *sides, comparison = generate_together(job, engines, width)
    else:
        sides = list(generate_apart(job, engines, width, stored))
    baseline, candidate = (side.sequences for side in sides)
    texts = Texts(job.prompt_tokens, [each.tokens for each in baseline], job.text)
    divergences = find_divergences(baseline, candidate, texts)
    steps, ran = compared_steps(baseline, divergences), [each for side in sides for each in side.ran]

    # Logits that are compared later follow the baseline's tokens, and the candidate's own pass did not.
    logs = [None if gate.logits_decide and comparison is None else side.log for side in sides]

    if comparison is None and (gate.logits_decide or gate.measure_quality or reference or gate.top_k.k):
        with recording_calls(engines) as scored:
            comparison, floor = _compare(job, engines, reference, texts, width)
        ran = scored if gate.logits_decide else ran
    if gate.logits_decide:
        steps = [len(tokens) for tokens in texts.sequences]

    tie_margin = floor["margin"] if floor and floor["margin"] else gate.tie_margin
    margins_from_scores(flipped(divergences), [side.leaders.scores for side in sides], tie_margin)
    if comparison is not None:
        margins_from_comparison(flipped(divergences), comparison, tie_margin)
    if unread := [flip for flip in flipped(divergences) if flip["margin"] is None]:
        with progress("Reading the margins", sum(flip["step"] + 1 for flip in unread)) as advance:
            add_margins(unread, engines, texts, width, tie_margin, advance)
    outputs = Outputs(baseline, candidate, texts, divergences, comparison, tie_margin)
    memories, problems = [side.memory for side in sides], [side.problems for side in sides]
    return Record(outputs, sides[0].recalled, memories, floor, steps, ran, problems, logs)


def _compare(
    job: Job, engines: Engines, reference: Scorer | None, texts: Texts, width: int
) -> tuple[pd.DataFrame, NoiseFloor | None]:
    pairs: list[tuple[Scorer, Scorer]] = [engines]
    if reference:
        pairs += [(reference, engine) for engine in engines]
        width = job.settings.generation.batch_size  # transformers is not invariant
    top_k = job.settings.gate.top_k.k or 1
    with progress("Comparing logits", sum(map(len, texts.sequences))) as advance:
        sides, *from_fp32 = compare_pairs(pairs, texts.prompts, texts.sequences, width, top_k, advance)
    return sides, noise_floor(*from_fp32) if from_fp32 else None
