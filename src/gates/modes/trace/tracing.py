"""One whole trace of two sides: align them, gather the evidence, and diagnose."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gates.common.errors import InputError
from gates.modes.trace.aligner import Alignment, Pairing, run_aligner
from gates.modes.trace.diagnosis import diagnose, find_suspects, noise_cause
from gates.modes.trace.evidence import gather
from gates.modes.trace.metrics import diagnose_logits
from gates.modes.trace.noise import faults_of_each_op, may_be_noise
from gates.modes.trace.routing import flips_note, may_have_flipped, near_tie
from gates.modes.trace.sides import Script, Traceable
from gates.results.trace import ALL_OPS, ROUTED_OPS, Breakpoint, Cause, LayerError, Trace, place_name
from gates.settings.trace import TraceSettings

RUNS = 2
"""How often each side reads the script, unless routing or noise needs a closer look."""


def trace_sides(
    reference: Traceable,
    candidate: Traceable,
    script: Script,
    settings: TraceSettings,
    on_step: Callable[[], object] = lambda: None,
) -> Trace:
    pairing = Pairing(reference.facing(candidate), candidate.facing(reference), script, settings.isolate)
    limits = settings.active_limits()
    alignment = run_aligner(pairing, limits, settings.keep_going, on_step)
    flipped = may_have_flipped(pairing, alignment)
    evidence = gather(
        pairing, [] if flipped else find_suspects(pairing, alignment), alignment.layers, on_step
    )
    model = reference.model or candidate.model
    tokenizer = model.tokenizer() if model else None
    causes = (
        _behind_flips(pairing, alignment, settings) if flipped else diagnose(pairing, alignment, evidence)
    )
    only_noise = checked = may_be_noise(pairing, alignment, causes, settings)
    if checked and (faults := faults_of_each_op(pairing, alignment, settings)):
        causes, only_noise = faults, False
    elif checked:  # Without a limit, a run still fails at a mismatch or a value that is not finite.
        alignment = run_aligner(pairing, {}, settings.keep_going, lambda: None)
        only_noise = alignment.first_failure is None
        causes = (
            [noise_cause(pairing, alignment.breakpoints)]
            if only_noise
            else diagnose(pairing, alignment, evidence)
        )
    points, failure = alignment.breakpoints, alignment.first_failure
    if failure is None:
        _require_compared(pairing, points)
    listed_steps = {0, failure["step"] if failure else 0, points[-1]["step"] if points else 0}
    pointer = _pointer(alignment, causes, pairing.isolate) if pairing.isolate or flipped or checked else ""
    return {
        "aligned": failure is None,
        "summary": _summary(alignment, only_noise) + pointer,
        "reference": evidence.sides[0],
        "candidate": evidence.sides[1],
        "prompt": None,
        "step": script.last_step,
        "tokens": list(script.tokens),
        "limits": limits,
        "isolated": settings.isolate,
        "compared": len(points),
        "first_difference": alignment.first_difference,
        "first_failure": failure,
        "by_layer": _by_layer(points),
        "breakpoints": [point for point in points if point["step"] in listed_steps],
        "logits": evidence.last_logits
        and diagnose_logits(*evidence.last_logits, script.last_step, tokenizer),
        "causes": causes,
        "notes": _notes(pairing, alignment),
    }


def _behind_flips(pairing: Pairing, free: Alignment, settings: TraceSettings) -> list[Cause]:
    """The faults that remain where both sides take the same experts. Without any, the flip."""
    pairing = replace(pairing, same_routing=True)
    alike = run_aligner(pairing, settings.active_limits(), settings.keep_going, lambda: None)
    causes = diagnose(
        pairing, alike, gather(pairing, find_suspects(pairing, alike), alike.layers, lambda: None)
    )
    if all(cause["kind"] == "noise" for cause in causes) and (tie := near_tie(pairing, free, alike)):
        return [tie]
    return causes


def _require_compared(pairing: Pairing, points: Sequence[Breakpoint]) -> None:
    """A step in which nothing was compared must not pass for aligned."""
    if silent := set(range(pairing.script.last_step + 1)) - {point["step"] for point in points}:
        raise InputError(
            f"Nothing was compared in step {min(silent)}: {pairing.reference.name} and "
            f"{pairing.candidate.name} yielded no breakpoint in common. Name at least one op on both sides."
        )


def _summary(alignment: Alignment, only_noise: bool) -> str:
    if alignment.first_failure is not None:
        return f"The sides diverge at {alignment.first_failure['message']}."
    count = f"{len(alignment.breakpoints):,} breakpoints"
    if alignment.first_difference is None:
        return f"The sides are bit-identical at all {count}."
    worst = max(alignment.breakpoints, key=lambda point: point["relative_l2"] or 0)
    found = f"are within the limits at all {count}"
    if only_noise:
        found = f"differ by noise alone at all {count}, since no op shows a fault when it runs alone"
    return (
        f"The sides {found}; the largest relative L2 is "
        f"{worst['relative_l2'] or 0:.2g}, at {place_name(worst['op'], worst['layer'])}."
    )


def _pointer(alignment: Alignment, causes: Sequence[Cause], isolated: bool) -> str:
    """A sentence on the cause, where that is not a fault at the first failure."""
    if not causes:
        return ""
    if causes[0]["kind"] == "noise":
        return " That is noise, with no sign of a faulty op." if isolated and alignment.first_failure else ""
    if causes[0]["kind"] == "routing_tie":
        return " That is a flipped tie in routing, with no sign of a faulty op."
    place, failure = place_name(causes[0]["op"], causes[0]["layer"]), alignment.first_failure
    named = failure is not None and place == place_name(failure["op"], failure["layer"])
    return "" if named else f" But the likely fault is at {place}."


def _by_layer(points: Sequence[Breakpoint]) -> list[LayerError]:
    errors: dict[tuple[str, int | None], LayerError] = {}
    for point in points:
        op, layer, new = point["op"], point["layer"], point["relative_l2"]
        error = errors.setdefault((op, layer), {"op": op, "layer": layer, "relative_l2": new, "passed": True})
        largest = error["relative_l2"]
        error["relative_l2"] = None if largest is None or new is None else max(largest, new)
        error["passed"] &= point["passed"]
    return list(errors.values())


def _notes(pairing: Pairing, alignment: Alignment) -> list[str]:
    notes = []
    seen = {point["op"] for point in alignment.breakpoints}
    compared = pairing.ops if alignment.first_failure else seen
    declared = pairing.reference.ops | pairing.candidate.ops
    # A model has no use for some: the routed ones without experts, and the dense MLP's with experts alone.
    absent = {"gate_up", "down"} if "experts" in declared else set(ROUTED_OPS)
    if missing := [op for op in ALL_OPS if op not in compared and op not in absent - declared]:
        notes.append(f"Not compared, since a side lacks them: {', '.join(missing)}.")
    if any(
        side.chunk and side.chunk != pairing.chunk and side.chunk < pairing.script.prefilled
        for side in (pairing.reference, pairing.candidate)
    ):
        notes.append("Both sides had to cut prefill alike, so one did not use chunks of its usual size.")
    if pairing.shared_logits:
        notes.append(
            f"A vocabulary is padded: the {pairing.shared_logits:,} logits that both have were compared."
        )
    if note := flips_note(pairing, alignment):
        notes.append(note)
    if pairing.isolate:
        notes.append("Each op was given the reference's input, so this says nothing of how errors add up.")
    return notes
