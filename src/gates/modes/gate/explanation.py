"""Explains a rejection: whether its flips are near-ties or damage, and the commands that look further."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from gates.common.commands import override_key, rerun_command
from gates.common.text import counted
from gates.compare.divergence import flipped
from gates.compare.logits import depths, finite_steps
from gates.engines.protocols import Ability
from gates.formats.registry import is_lossless
from gates.modes.gate.observations import Outputs
from gates.results.quality import ComparedStep, QualityCheck
from gates.results.release import (
    BAND_FACTOR,
    LEAST_PROMPTS,
    LEAST_STEPS,
    PROMPT_FACTOR,
    ReleaseCheck,
    budget_of,
)
from gates.results.result import Divergence, Explanation, Gates, NextStep
from gates.sides.job import Job

Flip = Divergence | ComparedStep
_TEMPLATE_KEYS = ("prompts.chat", "prompts.template_options")


class Lead(NamedTuple):
    """The step to look at."""

    prompt: int
    step: int
    local: bool = False
    """Its prompt or its depth is beyond its own limit."""


def next_steps(job: Job, lead: Lead, outputs: Outputs) -> list[NextStep]:
    finite = outputs.broken_at is None
    steps: list[NextStep] = [
        {"purpose": purpose, "command": _command(job, added)} for purpose, added in _offers(job, lead, finite)
    ]
    by_kl = finite and job.settings.gate.rule.main != "release" and (job.served or _is_lossy(job))
    return [*(_by_release(job, outputs) if by_kl else ()), *steps]


def _by_release(job: Job, outputs: Outputs) -> Iterator[NextStep]:
    """The release gate on the run's own prompts, or on its suite where those are too few for a verdict."""
    answers = dict(zip(map(tuple, outputs.texts.prompts), outputs.texts.sequences, strict=True))
    recordings = sum(bool(side.policy.recording) for side in job.sides)
    purpose = "Judge it by a budget of KL"
    if len(answers) >= LEAST_PROMPTS and sum(map(len, answers.values())) >= LEAST_STEPS:
        if recordings < len(job.sides):
            yield {"purpose": purpose, "command": _command(job, _gate(job, "release"))}
    elif not recordings:  # which hold no answer to other prompts
        keys = map(override_key, job.arguments)
        dropped = [
            key for key in keys if key.partition(".")[0] == "prompts" and not key.startswith(_TEMPLATE_KEYS)
        ]
        added = ["gate=release"]
        if _has_own_files(job):  # they may choose the prompts and their length
            added = ["gate.name=release", "prompts=large", "prompts.file=null", "prompts.limit=null"]
        command = _command(job, added, [*dropped, "generation.max_new_tokens"])
        yield {"purpose": f"{purpose}, on enough prompts for a verdict", "command": command}


def _offers(job: Job, lead: Lead, finite: bool) -> Iterator[tuple[str, list[str]]]:
    gate = job.settings.gate
    if job.served:
        return
    if finite and not gate.teacher_forced:
        yield "Judge every step by its logits", _gate(job, "quality")
    if finite and not gate.noise_floor and job.baseline.backend.name != "transformers":
        yield "Measure the noise floor", ["gate.noise_floor=true"]
    if finite and _is_lossy(job) and _can_rank(job):
        yield (
            "Rank layers and roles by their cost",
            ["mode=rank", *[f"rank.prompt={lead.prompt}"] * lead.local],
        )
    traced = ["mode=trace", f"trace.prompt={lead.prompt}", f"trace.step={lead.step}", "trace.keep_going=true"]
    # A lossy format's noise would hide a fault. A NaN shows through it, and may need it to arise.
    yield "Find the layer and op", traced + ["trace.isolate=true"] * (finite and _is_lossy(job))


def _is_lossy(job: Job) -> bool:
    """The candidate is not meant to give the baseline's values."""
    baseline, candidate = (side.arithmetic for side in job.sides)
    return any(
        getattr(baseline, name) != getattr(candidate, name) for name in ("weights", "inputs", "caches")
    ) or any(
        name != baseline.formats[use] and not (is_lossless(name) and is_lossless(baseline.formats[use]))
        for use, name in candidate.formats.items()
    )


def _can_rank(job: Job) -> bool:
    probed = all(Ability.PROBES in side.backend.abilities for side in job.sides)
    return probed and job.baseline.device == job.candidate.device


def _has_own_files(job: Job) -> bool:
    given = {override_key(each): each.partition("=")[2] for each in job.arguments}
    return any(key.startswith("-") for key in given) or given.get("gate", "strict") not in (
        "strict",
        "quality",
    )


def _gate(job: Job, name: str) -> list[str]:
    """The overrides for another gate on the same prompts. The file of `gate=release` chooses a suite."""
    if _has_own_files(job):
        return [f"gate.name={name}"]  # every file stays, whichever of them chose the prompts
    suite_given = "prompts" in map(override_key, job.arguments)
    return [f"gate={name}", *["prompts=default"] * (name == "release" and not suite_given)]


def _command(job: Job, added: list[str], without: Sequence[str] = ()) -> str:
    if {"gate", "gate.name"} & set(map(override_key, added)):
        without = [*without, "gate.name", "gate.baseline_tokens"]  # only a strict gate reads a file of tokens
    if {"gate", "gate.name", "mode"} & set(
        map(override_key, added)
    ):  # only a release gate takes a third side
        without = [
            *without,
            *(key for key in map(override_key, job.arguments) if key.startswith("incumbent")),
        ]
    return rerun_command(job.arguments, added, without)


def explain(job: Job, gates: Gates, outputs: Outputs, measured: bool) -> Explanation | None:
    """None unless tokens or logits reject. `measured` says that the tie margin comes from a noise floor."""
    if outputs.broken_at is None and not _rejected_by_outputs(gates):
        return None
    flips: Sequence[Flip] = flipped(outputs.divergences)
    if job.settings.gate.teacher_forced:
        flips = cast(QualityCheck, gates["quality"]).get("flips", [])
    widest = max(flips, key=lambda flip: abs(flip["margin"] or 0), default=None)
    explanation: Explanation = {
        "kind": "unknown",
        "sentence": "The margins of the flips could not be read, so they are not classed.",
        "tie_margin": outputs.tie_margin,
        "measured": measured,
        "next_steps": [],
    }
    if outputs.broken_at is not None:
        lead, explanation["kind"] = Lead(*outputs.broken_at), "not_finite"
        explanation["sentence"] = (
            f"This is damage: the logits hold a NaN or an infinity at prompt {lead.prompt}, step {lead.step}."
        )
    elif widest is not None:
        _class_flips(explanation, flips, widest)
        lead = Lead(widest["prompt"], widest["step"])
        if "release" in gates:
            lead, sentence = _largest_kl(outputs, gates["release"])
            explanation["sentence"] += f" {sentence}"
    elif not job.settings.gate.teacher_forced and (parted := next(filter(None, outputs.divergences), None)):
        lead, explanation["kind"] = Lead(parted["prompt"], parted["step"]), "no_flip"
        explanation["sentence"] = (
            f"No token flipped, but one side ends at prompt {lead.prompt}, step {lead.step}."
        )
    else:
        lead, sentence = _largest_kl(outputs, gates.get("release"))
        explanation["kind"], explanation["sentence"] = "no_flip", f"No token flipped. {sentence}"
    explanation["next_steps"] = next_steps(job, lead, outputs)
    return explanation


def _rejected_by_outputs(gates: Gates) -> bool:
    checks = (
        gates["tokens"],
        gates["quality"],
        gates.get("top_k"),
        gates.get("release"),
        gates.get("answers"),
    )
    return any(
        each and each["decides"] and not (each["passed"] or each.get("inconclusive")) for each in checks
    )


def _class_flips(explanation: Explanation, flips: Sequence[Flip], widest: Flip) -> None:
    margin, tie_margin = abs(widest["margin"] or 0), explanation["tie_margin"]
    basis = (
        f"{tie_margin:.3g} (the baseline's own noise, measured against fp32)"
        if explanation["measured"]
        else f"{tie_margin:g} (gate.tie_margin, a rule of thumb: no noise floor was measured)"
    )
    if damage := sum(flip["kind"] == "damage" for flip in flips):
        explanation["kind"] = "damage"
        explanation["sentence"] = (
            f"This looks like damage: {damage:,} of {counted(len(flips), 'flip')} overturned a margin wider "
            f"than {basis}, the widest {margin:.3g} at prompt {widest['prompt']}, step {widest['step']}."
        )
    elif all(flip["kind"] == "near_tie" for flip in flips):
        explanation["kind"] = "near_tie"
        explanation["sentence"] = (
            f"This looks like a near-tie: the widest margin among {counted(len(flips), 'flip')} is "
            f"{margin:.3g}, within {basis}."
        )


def _largest_kl(outputs: Outputs, release: ReleaseCheck | None) -> tuple[Lead, str]:
    """The step with the largest KL, within the prompt or the depth that is beyond its budget if one is."""
    steps, scope = finite_steps(outputs.scores), ""
    if release:
        budget, band = budget_of(release), release["worst_band"]
        if (release["worst_prompt_kl"] or 0) > PROMPT_FACTOR * budget:
            steps, scope = steps[steps.prompt == release["worst_prompt"]], " of the worst prompt"
        elif band and band["mean_kl"] > BAND_FACTOR * budget:
            depth = depths(steps, outputs.texts.prompts)
            steps, scope = steps[depth.between(band["first"], band["last"])], " at the worst depth"
    worst = steps.loc[steps.kl.idxmax()]
    lead = Lead(int(worst.prompt), int(worst.step), bool(scope))
    return lead, f"The largest KL{scope} is {worst.kl:.3g}, at prompt {lead.prompt}, step {lead.step}."
