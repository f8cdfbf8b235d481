"""Refuses a promotion that would vouch for something which the comparison never ran."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from gates.common.errors import InputError
from gates.engines.protocols import Placement, Runner
from gates.engines.rounding import scheme_label
from gates.formats.inputs import UNROUNDED
from gates.formats.registry import is_lossless
from gates.settings.generation import GenerationSettings
from gates.sides.arithmetic import Use
from gates.sides.job import Job
from gates.sides.side import Side

PHASES = ("prefill", "decode")


def require_decode_step(generation: GenerationSettings, control: bool) -> None:
    """The part of `require_compared` that the settings alone decide."""
    if generation.max_new_tokens == 1 and not control:
        raise InputError(
            "generation.max_new_tokens=1 compares only the token that prefill chooses, so the candidate's "
            "decode would never run. Set it to 2 or more."
        )


def require_applied(job: Job, runners: Sequence[Runner]) -> None:
    """Each engine runs the formats that its policy names, and the sides differ unless it is a control."""
    for side, runner in zip(job.sides, runners, strict=True):
        if not side.policy.remote:
            _require_formats(side, runner)
            _require_rounding(side, runner)
    if not job.control and not job.served and not _differing(job, runners):
        raise InputError(
            f"{job.candidate.key}={job.candidate.policy.name} changes nothing on this model: every matrix "
            "runs in the baseline's format and kernel. Choose another policy, or the baseline's own for a "
            "control run."
        )


def _require_formats(side: Side, runner: Runner) -> None:
    asked = side.arithmetic.formats
    for each in runner.describe().placements:
        wanted = asked.get(_use(each), each.requested)
        # `bf16` means "as stored", and `lossless12` leaves alone a matrix that it would enlarge.
        excused = is_lossless(wanted) and each.note is not None
        if each.requested != wanted or (each.format != wanted and not excused):
            raise InputError(
                f"The {side.name} asks for {wanted} in {_name(_use(each))}, but it runs in "
                f"{each.format}. Choose another format for it."
            )
    placed = {_use(each) for each in runner.describe().placements}
    for place, wanted in asked.items():
        if wanted != "bf16" and place not in placed:
            raise InputError(
                f"The {side.name} asks for {wanted} in {_name(place)}, but the engine runs no such matrix. "
                f"Remove it from {side.key}."
            )


def _require_rounding(side: Side, runner: Runner) -> None:
    asked, placements = side.arithmetic, runner.describe().placements
    named = side.policy.activations
    if named not in ("stored", "bf16") and all(layer is None for _, layer, _ in asked.inputs):
        raise InputError(
            f"{side.key}.activations={named} would change nothing: it applies to the lossy matrices of the "
            f"layers, and the {side.name} has none. Give {side.key}.weights a lossy format, or remove it."
        )
    for each in placements:
        wanted = scheme_label(asked.inputs.get(_use(each), [UNROUNDED]))
        if each.activations != wanted:
            raise InputError(
                f"The {side.name} asks for {wanted} activations in {_name(_use(each))}, but the engine runs "
                f"them in {each.activations}. Use another engine, or set {side.key}.activations=bf16."
            )
    if ({each.kv_cache for each in placements if each.kv_cache} or {"bf16"}) != {asked.kv_cache}:
        raise InputError(
            f"The {side.name} asks for a KV cache in {asked.kv_cache}, but the engine keeps another. "
            f"Use another engine, or set {side.key}.kv_cache=bf16."
        )


@contextmanager
def recording_calls(runners: Sequence[Runner]) -> Iterator[list[Placement]]:
    """Yields a list that holds, once the block ends, the placements which ran inside it."""
    before = [(each, each.calls) for runner in runners for each in runner.describe().placements]
    ran: list[Placement] = []
    yield ran
    ran += [each for each, calls in before if each.calls > calls]


def require_compared(
    job: Job,
    runners: Sequence[Runner],
    ran: Sequence[Placement],
    phases: Collection[str] = PHASES,
    baseline_ran: bool = True,
) -> None:
    """Every matrix in which the sides differ has run in each of `phases`.

    `ran` comes from `recording_calls`. `baseline_ran` is False where its tokens were recorded earlier.
    """
    differing, ran_ids = _differing(job, runners), set(map(id, ran))
    for side, runner in zip(job.sides, runners, strict=True):
        if side is job.baseline and not baseline_ran:
            continue
        for each in runner.describe().placements:
            if each.phase in phases and _use(each) in differing and id(each) not in ran_ids:
                raise InputError(
                    f"The {side.name}'s {_name(_use(each))} never ran in a compared step, so nothing "
                    "is known of it. Use more or longer prompts, or leave that matrix as the baseline has it."
                )


def require_decode_compared(steps: Sequence[int], control: bool) -> None:
    """`steps` counts each prompt's compared steps. Calls alone prove nothing: a batch runs past its ends."""
    if sum(steps) == 0:
        raise InputError("No token was compared. Use other prompts.")
    if max(steps) == 1 and not control:
        raise InputError(
            "Every sequence ended at its first token, which prefill chooses, so the candidate's decode was "
            "never compared. Use prompts with longer answers, or set generation.stop_at_eos=false."
        )


def _differing(job: Job, runners: Sequence[Runner]) -> set[Use]:
    baseline, candidate = (
        {
            (_use(each), each.format, (each.kernel, *side.arithmetic.inputs.get(_use(each), ())))
            for each in runner.describe().placements
        }
        for side, runner in zip(job.sides, runners, strict=True)
    )
    first, second = (
        (side.arithmetic.weights, side.arithmetic.options, side.arithmetic.caches, side.device)
        for side in job.sides
    )
    all_differ = job.stored_baseline or first != second
    return {place for place, _, _ in (baseline | candidate if all_differ else baseline ^ candidate)}


def _use(placement: Placement) -> Use:
    return placement.role, placement.layer, placement.phase


def _name(place: Use) -> str:
    role, layer, phase = place
    return f"{role} ({phase})" if layer is None else f"{role} of layer {layer} ({phase})"
