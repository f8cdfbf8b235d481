"""`mode=rank`: take one part at a time from the candidate into the baseline, and measure what it costs."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

from gates.common.errors import InputError
from gates.common.progress import progress
from gates.common.text import counted
from gates.engines.engine import Engine
from gates.engines.protocols import Ability
from gates.engines.swaps import Part, Swaps
from gates.modes.search.sensitivity import ANSWER_TOKENS, Prober
from gates.results.rank import Rank, RankedPart
from gates.results.result import Result
from gates.results.trace import place_name
from gates.sides import coverage
from gates.sides.job import Job
from gates.sides.loading import load_engines
from gates.sides.result import build_result
from gates.sides.workload import Workload

# Independent errors add up in KL. A part that costs this many times the whole is not such an error.
BEYOND_WHOLE = 3
# Only the head's input is rounded after these, so they do not have the floor.
_LAST = ("final_norm", "head")


def run_rank(asked: Job) -> Result:
    _require_rankable(asked)
    job, chosen = _quantized_in_prefill(asked), _chosen(asked)
    workload = job.workload.only(chosen).cut_to(ANSWER_TOKENS)
    engines = load_engines(job, workload.slot_lengths)
    if job.baseline.arithmetic != job.candidate.arithmetic:
        coverage.require_applied(job, engines)
    answers = _answers(engines.baseline, workload, job.vocab_size)

    swaps = Swaps(*engines)
    measured = {}
    with progress("Measuring each part", len(swaps.parts)) as advance:
        prober = Prober(swaps.host, workload.prompts, answers, len(chosen))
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


def _answers(baseline: Engine, workload: Workload, vocab_size: int) -> list[list[int]]:
    generated = workload.run(baseline.generate, "Generating with the baseline")
    if not all(each.finite for each in generated):
        raise InputError(
            "The baseline's own logits are not finite, so no KL can be measured from them. "
            "Find the op with mode=trace, or choose another baseline."
        )
    # The baseline may have chosen a row of padding that the candidate lacks.
    return [[token if token < vocab_size else 0 for token in each.tokens] for each in generated]


def rank_of(
    measured: Mapping[Part, float | None], whole: float | None, floor: float, prompts: list[int], steps: int
) -> Rank:
    parts: list[RankedPart] = []
    for (role, layer), kl in measured.items():
        cost = kl if kl is None or role in _LAST else max(kl - floor, 0.0)
        parts.append({"role": role, "layer": layer, "mean_kl": kl, "cost": cost})
    parts.sort(key=lambda part: (_order(part["cost"]), _order(part["mean_kl"])))
    roles = {part["role"]: _sum(each for each in parts if each["role"] == part["role"]) for part in parts}
    layers = {
        part["layer"]: _sum(each for each in parts if each["layer"] == part["layer"])
        for part in parts
        if part["layer"] is not None
    }
    return {
        "prompts": prompts,
        "steps": steps,
        "rounding_floor": floor,
        "mean_kl": whole,
        "parts": parts,
        "by_role": [
            {"role": each, "cost": roles[each]} for each in sorted(roles, key=lambda r: _order(roles[r]))
        ],
        "by_layer": [
            {"layer": each, "cost": layers[each]} for each in sorted(layers, key=lambda n: _order(layers[n]))
        ],
    }


def _order(cost: float | None) -> float:
    return -math.inf if cost is None else -cost


def _sum(parts: Iterable[RankedPart]) -> float | None:
    costs = [part["cost"] for part in parts]
    return None if None in costs else math.fsum(cost or 0 for cost in costs)


def summary_of(rank: Rank) -> str:
    if not rank["parts"]:
        return "No part differs from the baseline's in prefill, so there is nothing to rank."
    top, count = rank["parts"][0], counted(len(rank["parts"]), "differing part")
    name, cost, total = place_name(top["role"], top["layer"]), top["cost"], _sum(rank["parts"])
    whole = "logits that are not finite" if rank["mean_kl"] is None else f"a mean KL of {rank['mean_kl']:.3g}"
    if cost is None or total is None:
        found = f"{name} alone gives logits that are not finite"
    elif cost == 0:
        found = "none alone costs more than rounding does"
    else:
        found = f"{name} costs the most: {cost:.3g}, or {cost / total:.0%} of their sum"
    return f"Of {count}, {found}. The whole candidate has {whole}."


def warnings_of(rank: Rank) -> list[str]:
    whole = rank["mean_kl"]
    # Over many parts the floor's own scatter adds up too, so only the costliest is held against the whole.
    top = rank["parts"][0]["cost"] if rank["parts"] else None
    if whole is None or top is None or top <= BEYOND_WHOLE * max(whole, rank["rounding_floor"]):
        return []
    return [
        "One part alone costs far more than the whole candidate, so parts make up for each other, as where a "
        "quantizer has moved scales between a norm and a matrix. Their costs then do not show what hurts."
    ]
