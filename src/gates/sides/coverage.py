"""Refuses a promotion that would vouch for something which the comparison never ran."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from gates.common.errors import InputError
from gates.engines.protocols import Engine, Placement
from gates.sides.job import Engines, Job, Side
from gates.sides.placements import Place, asked_formats, place_of

PHASES = ("prefill", "decode")
# `bf16` means "as stored", and `lossless12` leaves alone a matrix that it would enlarge.
_MAY_KEEP_STORED_FORMAT = ("bf16", "lossless12")


def require_decode_step(job: Job) -> None:
    """The part of `require_compared` that the settings alone decide."""
    if job.settings.generation.max_new_tokens == 1 and not job.control:
        raise InputError(
            "generation.max_new_tokens=1 compares only the token that prefill chooses, so the candidate's "
            "decode would never run. Set it to 2 or more."
        )


def require_applied(job: Job, engines: Engines) -> None:
    """Each engine runs the formats that its policy names, and the sides differ unless it is a control."""
    for side, engine in zip(job.sides, engines, strict=True):
        _require_formats(side, engine)
    if not job.control and not _differing(job, engines):
        raise InputError(
            f"policy={job.candidate.policy.name} changes nothing on this model: every matrix runs in the "
            "baseline's format and kernel. Choose another policy, or the baseline's own for a control run."
        )


def _require_formats(side: Side, engine: Engine) -> None:
    policy = side.policy
    asked = asked_formats(policy, side.model.layer_count)
    for each in engine.placements:
        wanted = asked.get(place_of(each), each.requested)
        excused = wanted in _MAY_KEEP_STORED_FORMAT and each.note is not None
        if each.requested != wanted or (each.format != wanted and not excused):
            raise InputError(
                f"The {side.name} asks for {wanted} in {_name(place_of(each))}, but it runs in "
                f"{each.format}. Choose another format for it."
            )
    # A role may be absent from some layers of a hybrid model, unless the policy names that layer.
    placed = {place_of(each) for each in engine.placements}
    placed_formats = {(each.role, each.phase, each.requested) for each in engine.placements}
    for place, wanted in asked.items():
        role, layer, phase = place
        named = layer is not None and role in policy.layers.get(layer, {})
        if wanted != "bf16" and not (place in placed if named else (role, phase, wanted) in placed_formats):
            raise InputError(
                f"The {side.name} asks for {wanted} in {_name(place)}, but the engine runs no such matrix. "
                f"Remove it from {side.key}."
            )


@contextmanager
def recording_calls(engines: Engines) -> Iterator[list[Placement]]:
    """Yields a list that holds, once the block ends, the placements which ran inside it."""
    before = [(each, each.calls) for engine in engines for each in engine.placements]
    ran: list[Placement] = []
    yield ran
    ran += [each for each, calls in before if each.calls > calls]


def require_compared(
    job: Job,
    engines: Engines,
    ran: Sequence[Placement] | None = None,
    phases: Collection[str] = PHASES,
    baseline_ran: bool = True,
) -> None:
    """Every matrix in which the sides differ has run in each of `phases`.

    `ran` comes from `recording_calls`, and defaults to all that ever ran. `baseline_ran` is False where
    the baseline's tokens were recorded earlier.
    """
    differing = _differing(job, engines)
    ran_ids = None if ran is None else {id(each) for each in ran}
    for side, engine in zip(job.sides, engines, strict=True):
        if side is job.baseline and not baseline_ran:
            continue
        for each in engine.placements:
            has_run = each.calls > 0 if ran_ids is None else id(each) in ran_ids
            if each.phase in phases and place_of(each) in differing and not has_run:
                raise InputError(
                    f"The {side.name}'s {_name(place_of(each))} never ran in a compared step, so nothing "
                    "is known of it. Use more or longer prompts, or leave that matrix as the baseline has it."
                )


def require_decode_compared(job: Job, steps: Sequence[int]) -> None:
    """`steps` counts each prompt's compared steps. Calls alone prove nothing: a batch runs past its ends."""
    if sum(steps) == 0:
        raise InputError("No token was compared. Use other prompts.")
    if max(steps) == 1 and not job.control:
        raise InputError(
            "Every sequence ended at its first token, which prefill chooses, so the candidate's decode was "
            "never compared. Use prompts with longer answers, or set generation.stop_at_eos=false."
        )


def _differing(job: Job, engines: Engines) -> set[Place]:
    baseline, candidate = (
        {(place_of(each), each.format, each.kernel) for each in engine.placements} for engine in engines
    )
    stored = job.settings.mode == "gate" and job.settings.gate.baseline_tokens is not None
    all_differ = stored or not job.same_weights or job.baseline.device != job.candidate.device
    return {place for place, _, _ in (baseline | candidate if all_differ else baseline ^ candidate)}


def _name(place: Place) -> str:
    role, layer, phase = place
    return f"{role} ({phase})" if layer is None else f"{role} of layer {layer} ({phase})"
