"""`mode=search`: probe each matrix, try mixes on some prompts, and confirm the winner once on the others."""

import dataclasses
import gc
import math
from collections.abc import Sequence
from typing import cast

from gates.common.errors import InputError
from gates.common.progress import progress
from gates.common.text import counted
from gates.engines.engine import Engine
from gates.engines.protocols import Ability
from gates.formats.registry import HEAD_ONLY
from gates.modes.gate.checks.artifact import file_differences
from gates.modes.gate.mode import require_checkable, run_gate
from gates.modes.gate.verdict import early_rejection
from gates.modes.search.margin import Split, split_prompts
from gates.modes.search.ranking import descend, rank_moves
from gates.modes.search.sensitivity import Prober, Sensitivities, measure_sensitivities, plan_probes
from gates.modes.search.space import (
    Budget,
    OutOfBudget,
    Space,
    mixed_policy,
    search_formats,
    size_of,
    uniform_changes,
)
from gates.modes.search.trials import Trials
from gates.results.check import is_inconclusive
from gates.results.release import LEAST_PROMPTS, LEAST_STEPS
from gates.results.result import Result
from gates.results.search import (
    POLICY_FILE,
    REJECTED_FILE,
    Confirmation,
    Search,
    bytes_of,
    found_policy,
)
from gates.settings.side import SideSettings
from gates.sides import coverage
from gates.sides.baseline_cache import BaselineCache
from gates.sides.job import Job
from gates.sides.loading import Engines, load_engines
from gates.sides.result import build_result


def run_search(job: Job) -> Result:
    _require_searchable(job)
    split = split_prompts([job.text(tokens) for tokens in job.usual_tokens], job.settings.search.held_out)
    split.held_out.extend(index for index, prompt in enumerate(job.prompts) if prompt.long)  # too slow to try
    _require_evidence(job, split, job.settings.generation.max_new_tokens)
    # Any changed policy will do for the checks of input, which excuse a control.
    formats = search_formats(job)
    changed = mixed_policy(job, uniform_changes(job, formats[0]))
    require_checkable(_narrowed(job, split.held_out, changed))
    if rejection := early_rejection(job, file_differences(job)):
        return rejection

    result, winner = _search(job, _narrowed(job, split.searched, changed), split)
    if winner is not None:
        gc.collect()  # the formats that lost leave before the winner's memory and speed are measured
        result = _confirmed(result, _narrowed(job, split.held_out, winner))
    notes = []
    if repeats := len(job.prompts) - len(split.searched) - len(split.held_out):
        notes.append(f"The search left out {counted(repeats, 'repeated prompt')}.")
    if left_out := [name for name in job.settings.search.formats if name not in formats]:
        notes.append(f"The search left out what vLLM could not load: {', '.join(left_out)}.")
    if result["search"]["out_of_budget"]:
        notes.append("The budget ran out. A larger search.budget may find a smaller policy.")
    return result | {"notes": result["notes"] + notes}


def _require_searchable(job: Job) -> None:
    settings = job.settings
    for side in job.sides:
        side.require(
            Ability.PROBES,
            "mode=search",
            "It has no bytes to save: search a checkpoint in model.engine=gates.",
        )
    for name in ("baseline_tokens", "save_baseline_tokens"):
        if getattr(settings.gate, name) is not None:
            raise InputError(f"gate.{name} covers all prompts, but a search parts them. Remove it.")
    if settings.policy.prefill == "bf16" and settings.search.minimize == "held":
        raise InputError(
            "With policy.prefill=bf16, every format is held beside the bf16 copy and saves no memory. "
            "Set search.minimize=read, or policy.prefill=same."
        )
    for name in (*settings.search.formats, settings.baseline.head):
        if settings.policy.kernels == "vendor" and name in HEAD_ONLY:
            raise InputError(
                f"The search would try a {name} head, which exists only in the project's kernels. "
                "Set policy.kernels=invariant, or leave that format out."
            )


def _require_evidence(job: Job, split: Split, steps_each: float) -> None:
    """A search that could only end inconclusive is refused before it starts."""
    needed = max(LEAST_PROMPTS, math.ceil(LEAST_STEPS / steps_each - 1e-9))
    if job.settings.gate.rule.main == "release" and min(map(len, split)) < needed:
        raise InputError(
            f"gate=release needs {LEAST_PROMPTS} distinct prompts and {LEAST_STEPS:,} steps, both to search "
            f"on and to confirm on. At {steps_each:.0f} steps a prompt that is {needed} prompts each, but "
            f"search.held_out={job.settings.search.held_out:g} leaves {len(split.searched)} and "
            f"{len(split.held_out)}. Give more prompts, or raise generation.max_new_tokens."
        )


def _narrowed(job: Job, indices: Sequence[int], policy: SideSettings) -> Job:
    """The gate of `policy` on some of the prompts. It shares the job's checkpoints and loaded weights."""
    return dataclasses.replace(
        job.with_candidate(policy),
        settings=dataclasses.replace(job.settings, mode="gate", policy=policy),
        prompts=[job.prompts[index] for index in indices],
    )


def _search(job: Job, seen: Job, split: Split) -> tuple[Result, SideSettings | None]:
    """A rejection, which only a confirmation can overturn, and the policy to confirm."""
    settings = job.settings.search
    budget = Budget(settings.budget - 1)  # the last one is the confirmation's
    with progress("Loading each format"):
        mixes = [{}, *(uniform_changes(job, name) for name in search_formats(job))]
        later = [dataclasses.replace(job.candidate, policy=mixed_policy(job, each)) for each in mixes]
        engines = load_engines(seen, seen.workload.slot_lengths, later)
        space = Space(seen)
    plan = plan_probes(space, budget)

    answers = _answers(seen, engines.baseline)
    trials = Trials(seen, space, engines.baseline, answers or [], len(split.held_out), budget)
    found, out_of_budget = Sensitivities(), False
    if answers:
        _require_evidence(job, split, sum(map(len, answers)) / len(answers))
        prober = Prober(space.engine({}, prefill="same"), seen.prompt_tokens, answers, settings.probe_prompts)
        found = measure_sensitivities(space, prober, plan, budget, not job.settings.gate.teacher_forced)
        del prober
        try:
            with progress(f"Trying mixes, with {counted(budget.left, 'evaluation')} left"):
                descend(rank_moves(found.choices), trials.accepts)
        except OutOfBudget:
            out_of_budget = True

    search: Search = {
        "outcome": "nothing_smaller",
        "minimize": settings.minimize,
        "budget": settings.budget,
        "evaluations": budget.spent,
        "out_of_budget": out_of_budget,
        "search_prompts": split.searched,
        "held_out_prompts": split.held_out,
        "baseline": size_of(engines.baseline),
        "rounding_floor": found.floor,
        "probes": found.probes,
        "trials": trials.done,
        "winner": None,
        "confirmation": None,
    }
    winner = None
    if trials.best:
        index, changes = trials.best
        winner = mixed_policy(job, changes)
        search["winner"] = {
            **size_of(space.engine(changes)),
            "policy": found_policy(winner),
            "trial": index,
            "path": str(job.folder / REJECTED_FILE),
        }
    return _rejection(job, search, Engines(engines.baseline, space.start), finite=answers is not None), winner


def _answers(seen: Job, baseline: Engine) -> list[list[int]] | None:
    """None if the baseline's own logits are not finite."""
    generated, _ = BaselineCache.of(seen).generate(baseline)
    if not all(each.finite for each in generated):
        return None
    coverage.require_decode_compared([len(each.tokens) for each in generated], seen.control)
    return [each.tokens for each in generated]


def _rejection(job: Job, search: Search, engines: Engines, finite: bool) -> Result:
    if not finite:
        summary = "The baseline's logits are not finite, so no policy can pass."
    elif search["trials"]:
        closest = max(search["trials"], key=lambda trial: bytes_of(trial, search["minimize"]))
        summary = (
            "Nothing smaller than the baseline passes on the search prompts"
            f"{' by search.margin' if closest['within_limits'] else ''}. "
            f"In the largest mix tried: {'; '.join(each.rstrip('.') for each in closest['problems'])}."
        )
    else:
        summary = "No mix of search.formats is smaller than the baseline."
    return build_result(job, engines, "reject", summary, control=False, candidate=None, search=search)


def _confirmed(rejection: Result, held_out: Job) -> Result:
    """Run the whole gate, once, on the search's winner. Its verdict replaces that of `rejection`."""
    search, gate = rejection["search"], run_gate(held_out)
    winner, promoted = search["winner"], gate["verdict"] == "promote"
    assert winner is not None
    confirmation = cast(
        Confirmation, {key: value for key, value in gate.items() if key in Confirmation.__annotations__}
    )
    if "explanation" in gate:  # its next steps would name prompts by their held-out numbers
        confirmation["explanation"] = gate["explanation"] | {"next_steps": []}

    size, before = (bytes_of(each, search["minimize"]) for each in (winner, search["baseline"]))
    subject = f"A policy with {size / before:.1%} of the baseline's bytes {search['minimize']}"
    failed = "is not confirmed" if is_inconclusive(gate["gates"]) else "fails"
    outcome = "passes" if promoted else f"won the search, but {failed}"
    search = search | {
        "outcome": "found" if promoted else "failed_confirmation",
        "evaluations": search["evaluations"] + 1,
        "winner": winner | {"path": str(held_out.folder / POLICY_FILE)} if promoted else winner,
        "confirmation": confirmation,
    }
    taken = ("verdict", "seconds", "candidate", "tokens_compared", "longest_context", "notes", "warnings")
    summary = f"{subject} {outcome} on {counted(len(held_out.prompts), 'unseen prompt')}. {gate['summary']}"
    changes = {key: value for key, value in gate.items() if key in taken}
    return cast(Result, {**rejection, **changes, "summary": summary, "search": search})
