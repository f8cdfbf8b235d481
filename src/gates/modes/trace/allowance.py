"""The error that rounding and the sides' formats explain at one op."""

from gates.formats.registry import BF16_ERROR, expected_error
from gates.modes.trace.aligner import PRODUCTS, Pairing
from gates.results.trace import OpLocation

ROUNDING = BF16_ERROR
"""The relative L2 that 16-bit operands can give one op."""
_UNKNOWN_FORMAT_ERROR = 0.15
_IN_A_ROW = 2
"""The factor on a format's error where it passes through gate, up and down."""


def formats_at(pairing: Pairing, place: OpLocation) -> list[str | None]:
    key = place["op"], place["layer"], "decode" if place["step"] else "prefill"
    return [side.formats.get(key) for side in (pairing.reference, pairing.candidate)]


def allowed_error(pairing: Pairing, place: OpLocation) -> float:
    formats = formats_at(pairing, place)
    if place["op"] not in PRODUCTS and not any(formats):
        return ROUNDING
    error = max(map(_format_error, formats))
    return error * _IN_A_ROW if place["op"] == "experts" and error > ROUNDING else error


def _format_error(name: str | None) -> float:
    return _UNKNOWN_FORMAT_ERROR if name is None else expected_error(name)
