"""Decides whether a trace passed its limit through noise alone.

The error of a healthy 8-bit format adds up past any fixed limit within a few layers. So where the diagnosis
sees only noise, each op is run alone, on the reference's input, and held to what its own formats explain.
"""

from collections.abc import Sequence
from dataclasses import replace

from gates.formats.registry import BF16_ERROR, FP8_ERROR, expected_error
from gates.modes.trace.aligner import Alignment, Pairing, run_aligner
from gates.modes.trace.diagnosis import all_faults
from gates.modes.trace.sides import FP8_CACHE
from gates.results.trace import Cause
from gates.settings.trace import LIMIT_NAMES, TraceSettings


def may_be_noise(
    pairing: Pairing, alignment: Alignment, causes: Sequence[Cause], settings: TraceSettings
) -> bool:
    """Whether a failure is to be checked op by op.

    A limit that the user chose always stands. So does the default for sides whose formats are unknown or
    have under 8 bits, as that much noise could hide a fault.
    """
    failure, sides = alignment.first_failure, (pairing.reference, pairing.candidate)
    chosen = settings.limits != "relative" or any(getattr(settings, name) is not None for name in LIMIT_NAMES)
    if failure is None or failure["kind"] != "limit" or chosen or not all(side.formats for side in sides):
        return False
    names = {part for side in sides for name in side.formats.values() for part in name.split("+")}
    error = max(FP8_ERROR if name == FP8_CACHE else expected_error(name) for name in names)
    harmless = {"noise", "routing_tie"} if error > BF16_ERROR else {"noise"}
    return error <= FP8_ERROR and {cause["kind"] for cause in causes} <= harmless


def faults_of_each_op(pairing: Pairing, alignment: Alignment, settings: TraceSettings) -> list[Cause]:
    """The faults that show where each op of every step runs alone. Empty for healthy sides."""
    alone = replace(pairing, isolate=True)
    if not (pairing.isolate and settings.keep_going):
        alignment = run_aligner(alone, settings.active_limits(), True, lambda: None)
    return all_faults(alone, alignment)
