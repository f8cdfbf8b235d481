"""The third side of a gate: what is served today. It is measured against the baseline, and then unloaded."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import pandas as pd
import torch

from gates.common.errors import InputError
from gates.common.progress import progress
from gates.compare.top_k import TopKBound, bound_at, compare_tops
from gates.engines.generation import tops_of
from gates.engines.protocols import Generated, Top
from gates.modes.gate.checks import throughput
from gates.modes.gate.observations import Incumbent, Observations, Outputs
from gates.modes.gate.observe import observe, require_observable
from gates.results.result import IncumbentResult, SideResult
from gates.results.throughput import ThroughputCheck, headline_timings
from gates.sides.job import Job
from gates.sides.result import side_result
from gates.sides.side import Side

RUINED = 1.0
"""A mean KL at which the incumbent is more likely broken, or another model, than a standard to hold."""
Tops = tuple[list[Top], list[Top]]


class Measured(NamedTuple):
    """All that outlives the incumbent's runner."""

    steps: pd.DataFrame
    described: SideResult
    throughput: ThroughputCheck
    allowance: float
    tops: Tops | None
    bound: TopKBound | None
    sequences: list[Generated]


def incumbent_job(job: Job) -> Job:
    """The baseline against the incumbent. Only the run against the candidate records the baseline."""
    assert job.incumbent is not None
    unrecorded = replace(job.baseline.policy, server=replace(job.baseline.policy.server, record=None))
    return replace(job, baseline=replace(job.baseline, policy=unrecorded), candidate=job.incumbent)


def require_measurable(job: Job) -> None:
    require_observable(incumbent_job(job), scores=True)


def measure_incumbent(job: Job) -> Measured:
    measured = _measure(job)
    gc.collect()  # the three sides need not fit in memory together
    torch.cuda.empty_cache()
    return measured


def _measure(job: Job) -> Measured:
    gate = replace(job.settings.gate, noise_floor=False)
    seen = observe(incumbent_job(replace(job, settings=replace(job.settings, gate=gate))), True, None, ())
    steps = seen.outputs.scores
    if seen.outputs.broken_at is not None or steps.prompt.nunique() < len(job.prompts):
        raise InputError(
            "The incumbent or the baseline gave logits that are missing or not finite, so there is nothing "
            "to hold the candidate to. Gate the incumbent by itself, as policy."
        )
    if (mean := steps.kl.mean()) > RUINED and gate.release.max_mean_kl is None:
        raise InputError(
            f"The incumbent has a mean KL of {mean:.3g} from the baseline, so nearly anything would be no "
            "worse. Check that it is the same model, or set a limit with gate.release.max_mean_kl."
        )
    timed = cast(ThroughputCheck, throughput.judge_throughput(seen, False).check)
    described = side_result(seen.job.candidate, seen.runners[1].describe())
    measured = Measured(
        steps, described, timed, seen.allowance, _tops(seen), seen.outputs.bound, seen.outputs.candidate
    )
    for runner in seen.runners:
        runner.finish()
    return measured


def against(measured: Measured, seen: Observations) -> Observations:
    """`seen` with its incumbent. If any side is a server, both KLs are taken over the same top k."""
    steps, own, bound = measured.steps, seen.outputs.scores, None
    if measured.tops is not None:
        bounds = [each.k for each in (measured.bound, seen.outputs.bound) if each]
        k, ends = min(_widest(seen.job), *bounds), seen.outputs.texts.end_tokens

        def cut(tops: Tops) -> pd.DataFrame:
            return compare_tops(tops[0], [Top(top.ids[:, :k], top.logprobs[:, :k]) for top in tops[1]], ends)

        steps, own, bound = cut(measured.tops), cut(cast(Tops, _tops(seen))), bound_at(k)
    incumbent = Incumbent(
        steps, own, measured.described, measured.throughput, measured.allowance, bound, measured.sequences
    )
    return replace(seen, incumbent=incumbent)


def _widest(job: Job) -> int:
    """The most logprobs that a server of the run is asked for, or 0 without a server."""
    return max((side.server.top_k for side in job.settings.all_sides if side.remote), default=0)


def _tops(seen: Observations) -> Tops | None:
    """The other side's likeliest tokens at each compared step, and the baseline's logprobs for them."""
    if not (k := _widest(seen.job)):
        return None
    (baseline, other), outputs = seen.records, seen.outputs
    if other.side.policy.remote:
        return outputs.tops
    along = outputs.texts.prompts, outputs.texts.sequences, seen.job.settings.generation.batch_size
    with progress(f"Reading the {other.side.name}'s top {k}", sum(map(len, along[1]))) as advance:
        own = tops_of(other.engine.score(*along), _nothing_wanted(outputs), advance, own=k)
    return outputs.tops[0] if outputs.tops else baseline.runner.score_top(*along, own), own


def _nothing_wanted(outputs: Outputs) -> list[Top]:
    lengths = map(len, outputs.texts.sequences)
    return [Top(torch.empty(length, 0, dtype=torch.int64), torch.empty(length, 0)) for length in lengths]


def incumbent_result(incumbent: Incumbent, own: ThroughputCheck, candidate: Side) -> IncumbentResult:
    """The side, with the candidate's size and speed over its own where both are known."""
    both_served = candidate.policy.remote and "server" in incumbent.described

    def size(check: ThroughputCheck) -> float | None:
        return cast(dict[str, int | None], check["candidate"]).get("weight_bytes_in_format")

    def speed(check: ThroughputCheck) -> float | None:
        if not both_served:  # Each was timed in turn with the baseline. A CPU runs every format alike.
            return None if candidate.device.type == "cpu" else check["speedup"]
        headline = headline_timings(check["timings"]).get("candidate")
        return headline["tokens_per_second"] if headline else None

    def ratio(figure: Callable[[ThroughputCheck], float | None]) -> float | None:
        ours, theirs = figure(own), figure(incumbent.throughput)
        return ours / theirs if ours and theirs else None

    return {**incumbent.described, "candidate_size": ratio(size), "candidate_speedup": ratio(speed)}
