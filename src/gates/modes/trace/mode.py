"""`mode=trace`: choose what to trace, trace the candidate against the reference, and give the result."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from gates.common.errors import InputError
from gates.common.progress import progress
from gates.compare.divergence import Texts, find_divergences, first_difference, transcripts
from gates.engines.protocols import Ability, Generated
from gates.modes.trace.sides import Script, script_of, side_of_engine
from gates.modes.trace.tracing import RUNS, trace_sides
from gates.results.result import PromptResult, Result
from gates.results.trace import Trace
from gates.sides import coverage
from gates.sides.baseline_cache import BaselineCache
from gates.sides.job import Job
from gates.sides.loading import Engines, load_engines
from gates.sides.result import build_result
from gates.sides.side import Side

DEFAULT_STEPS = 4
"""Decode steps to trace where the sides' tokens never part."""


class Target(NamedTuple):
    script: Script
    prompt: int | None = None
    parted: bool = False
    """The sides' generations part at the script's last step."""
    generations: Sequence[PromptResult] = ()
    """Of all prompts, where they had to be generated to find the first that parts."""


def run_trace(job: Job) -> Result:
    settings = job.settings.trace
    for side in job.sides:
        side.require(Ability.SESSIONS, "mode=trace", "Trace its checkpoint instead.")
    if by_transformers := settings.reference == "transformers":
        policy = dataclasses.replace(job.baseline.policy, kernels="invariant")
        job = dataclasses.replace(job, baseline=job.baseline.in_transformers(policy))
    script = None
    if settings.tokens is not None:
        script = script_of(settings.tokens, settings.position, *(side.model for side in job.sides))
    engines = load_engines(job, [len(script.tokens)] if script else _generation_lengths(job))
    coverage.require_applied(job, engines)
    target = Target(script) if script else _find_target(job, engines)

    reference_name = job.baseline.policy.name + (" in transformers" if by_transformers else "")
    reference = side_of_engine(engines.baseline, reference_name, job.model, job.baseline.model.vocab_size)
    candidate = side_of_engine(engines.candidate, job.candidate.policy.name, job.candidate.model)
    steps = target.script.last_step + 1
    with coverage.recording_calls(engines) as ran, progress("Tracing", RUNS * steps) as advance:
        trace = trace_sides(reference, candidate, target.script, settings, lambda: advance(1))
    if trace["aligned"]:
        _require_decode(job, target.script)
        coverage.require_compared(job, engines, ran, coverage.PHASES if steps > 1 else ["prefill"])
    trace["prompt"] = target.prompt
    trace["notes"] += _notes(target, trace)

    return build_result(
        job,
        engines,
        "promote" if trace["aligned"] else "reject",
        trace["summary"],
        notes=trace["notes"],
        trace=trace,
        tokens_compared=max((point["step"] + 1 for point in trace["breakpoints"]), default=0),
        prompts=list(target.generations),
    )


def _generation_lengths(job: Job) -> list[int]:
    """Checks `trace.prompt` and `trace.step` too, since nothing is loaded yet."""
    settings, generation = job.settings.trace, job.settings.generation
    if settings.prompt is not None and settings.prompt >= len(job.prompts):
        raise InputError(
            f"trace.prompt={settings.prompt} is past the last prompt. Give 0 to {len(job.prompts) - 1}."
        )
    if settings.step is not None and settings.step >= generation.max_new_tokens:
        raise InputError(
            f"trace.step={settings.step} is past the generation's end. Give 0 to "
            f"{generation.max_new_tokens - 1}, or raise generation.max_new_tokens."
        )
    return [length + 1 for length in job.workload.slot_lengths]


def _find_target(job: Job, engines: Engines) -> Target:
    """Both sides read the reference's tokens, as they have done up to the step at which they part."""
    prompt, step = job.settings.trace.prompt, job.settings.trace.step
    generations: list[PromptResult] = []
    parting = None
    if prompt is None:
        reference, candidate = (_generate(job, engines, side) for side in job.sides)
        texts = Texts(job.prompt_tokens, [each.tokens for each in reference], job.text)
        divergences = find_divergences(reference, candidate, texts)
        generations = transcripts(job.prompts, job.text, reference, candidate, divergences, None)
        prompt = next((each["prompt"] for each in divergences if each), 0)
        history, parting = reference[prompt], first_difference(reference[prompt], candidate[prompt])
    else:
        (history,) = _generate(job, engines, job.baseline, prompt)
        if step is None:
            parting = first_difference(history, *_generate(job, engines, job.candidate, prompt))
    if step is None:
        step = min(DEFAULT_STEPS, len(history.tokens)) if parting is None else parting
    if step > len(history.tokens):
        raise InputError(
            f"trace.step={step} is past the end of prompt {prompt}, for which the reference generates "
            f"{len(history.tokens)} tokens. Lower it, or set generation.stop_at_eos=false."
        )
    tokens = job.prompt_tokens[prompt]
    # The reference may have chosen a row of padding that the candidate lacks.
    answer = [token if token < job.vocab_size else 0 for token in history.tokens[:step]]
    return Target(Script(tokens + answer, len(tokens)), prompt, step == parting, generations)


def _generate(job: Job, engines: Engines, side: Side, prompt: int | None = None) -> list[Generated]:
    """All prompts, or the one given."""
    engine = engines.baseline if side is job.baseline else engines.candidate
    workload, label = job.workload, f"Generating with the {side.name}"
    as_gated = side is job.candidate or job.settings.trace.reference == "baseline"
    # An engine that is not invariant repeats the gate's tokens only in the gate's batches.
    if prompt is not None and (engine.invariant or not as_gated):
        if (step := job.settings.trace.step) is not None:
            workload = workload.cut_to(max(step, 1))
        return workload.only([prompt]).run(engine.generate, label)
    cached = as_gated and side is job.baseline
    generated = BaselineCache.of(job).generate(engine)[0] if cached else workload.run(engine.generate, label)
    return generated if prompt is None else [generated[prompt]]


def _require_decode(job: Job, script: Script) -> None:
    for side in job.sides:
        if script.last_step == 0 and side.policy.prefill == "bf16" and not job.control:
            raise InputError(
                f"{side.key}.prefill=bf16 leaves prefill alone, and only prefill was traced. "
                "Trace a decode step too: raise trace.step, or lower trace.position."
            )


def _notes(target: Target, trace: Trace) -> list[str]:
    if not target.parted or trace["logits"] is None or trace["isolated"]:
        return []
    where = f"The sides' tokens part at step {trace['step']} of prompt {target.prompt}"
    if trace["logits"]["reference_argmax"]["token"] == trace["logits"]["candidate_argmax"]["token"]:
        return [f"{where}, but not when it runs alone without graphs: look at the batch gate."]
    if trace["aligned"]:
        return [f"{where}, though no op shows a fault: aligned does not mean equal tokens."]
    return []
