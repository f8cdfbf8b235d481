"""What vLLM can load: a format, an input scheme and a shape -> the scheme of a compressed-tensors group."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gates.formats.base import BLOCK
from gates.formats.inputs import UNROUNDED, InputScheme
from gates.formats.integers import BY_WIDTH, GROUPS

_INTEGERS = re.compile(r"int([48])(?:_(row|g\d+))?(_zp)?")
_ALIGNMENT = 16
"""The columns of a matrix are a multiple of this for every kernel."""
_VOCABULARY_PADDING = 64

# The input schemes for which vLLM has a product, beside bf16.
_INPUTS = {
    "row_fp8": ("fp8_token", "fp8_static"),
    "tile_fp8": ("fp8_group",),
    "int8": ("int8_token", "int8_static"),
    "nvfp4": ("nvfp4",),
}
# Those for which it has a product of experts. FP8 weights have none with bf16.
_EXPERT_INPUTS = {
    "row_fp8": ("fp8_token", "fp8_static"),
    "tile_fp8": ("fp8_group",),
    "int8": ("bf16", "int8_token"),
    "int4": ("bf16",),
    "nvfp4": ("bf16", "nvfp4"),
    "mxfp4": ("bf16",),
}
_GROUPS = {"tile_fp8": BLOCK, "nvfp4": 16, "mxfp4": 32, "row_fp8": None}


class Scheme(NamedTuple):
    format: str
    """`row_fp8`, `tile_fp8`, `nvfp4`, `mxfp4`, `int8` or `int4`."""
    group: int | None
    """The columns that share a scale. None is all."""
    zero_points: bool = False
    inputs: str = "bf16"
    one_scale: bool = False
    """All rows share it."""

    def __str__(self) -> str:
        integers = self.format not in _GROUPS
        group = f" in groups of {self.group}" if integers and self.group else ""
        return f"{self.format}{group}{' with zero points' * self.zero_points} on {self.inputs} inputs"


class Unloadable(Exception):
    """Says why, in a clause."""


def scheme_of(label: str, inputs: InputScheme, shapes: Sequence[tuple[int, int]], role: str) -> Scheme | None:
    """None is plain bf16. `shapes` are those of the parts of one fused matrix."""
    if label == "bf16":
        return None
    if role == "router":
        raise Unloadable(f"a router stays bf16, and this one is {label}")
    columns, head = shapes[0][1], role == "head"
    scheme = _weights(label, columns)
    if columns % (multiple := scheme.group or _ALIGNMENT):
        raise Unloadable(f"{label} needs a multiple of {multiple} columns, and the matrix has {columns}")
    if label == "tile_fp8" and any(rows % BLOCK for rows, _ in shapes[:-1]):
        raise Unloadable(
            f"a tile of tile_fp8 cannot span two parts, and they are no multiples of {BLOCK} rows"
        )
    if scheme.zero_points and (scheme.format == "int8" or any(rows % 8 for rows, _ in shapes)):
        raise Unloadable("zero points need 4 bits and a multiple of 8 rows")
    if head and label.endswith("_fp8") and inputs == UNROUNDED:
        raise Unloadable("its kernel for weight-only FP8 takes no head")
    if head and shapes[0][0] % _VOCABULARY_PADDING and (scheme.zero_points or label == "tile_fp8"):
        raise Unloadable(f"a head in {label} needs a multiple of {_VOCABULARY_PADDING} rows")
    if inputs != UNROUNDED:
        _require_inputs(label, inputs)
    return scheme._replace(inputs=inputs.name)


def experts_scheme(gate_up: Scheme | None, down: Scheme | None, hidden: int) -> Scheme | None:
    """The one scheme of a layer's experts."""
    if gate_up != down:
        raise Unloadable(
            f"a layer's experts need one scheme, and have {gate_up or 'bf16'} and {down or 'bf16'}"
        )
    if (scheme := gate_up) is None:
        return None
    if scheme.inputs not in _EXPERT_INPUTS[scheme.format]:
        raise Unloadable(f"it has no product of {scheme.format} experts and {scheme.inputs} inputs")
    if hidden % (multiple := _marlin_tile(scheme)):
        raise Unloadable(f"experts in {scheme} need a multiple of {multiple} as hidden size, not {hidden}")
    return scheme._replace(one_scale=scheme.inputs == "fp8_static")


def _marlin_tile(scheme: Scheme) -> int:
    """What must divide the hidden size of the experts for which Hopper has no kernel but Marlin."""
    if scheme.format not in _GROUPS and scheme.inputs == "bf16" and not scheme.group:
        return 128
    return 64 if scheme.format == "nvfp4" else 1


def _weights(label: str, columns: int) -> Scheme:
    if label in _GROUPS:
        return Scheme(label, _GROUPS[label])
    if not (match := _INTEGERS.fullmatch(label)):
        raise Unloadable(f"it has no kernel for {label}")
    format, size = BY_WIDTH[int(match[1])], match[2]
    group = format.own_group(columns) if size is None else None if size == "row" else int(size[1:])
    if group not in (None, *GROUPS):
        raise Unloadable(f"it has no kernel for groups of {group}")
    return Scheme(format.name, group, bool(match[3]))


def _require_inputs(label: str, inputs: InputScheme) -> None:
    if inputs.name not in _INPUTS.get(label, ()) or inputs.group != BLOCK:
        raise Unloadable(f"it has no product of {label} weights and these {inputs.name} inputs")
    if inputs.name == "nvfp4" and inputs.scale is None:
        raise Unloadable("nvfp4 inputs need a calibrated global scale")
