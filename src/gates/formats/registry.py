"""Every format by its name, and what others need to know of one. It imports without torch."""

import pkgutil
import re
import sys
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import TYPE_CHECKING, NamedTuple

from gates.common.errors import InputError
from gates.settings.policy import Policy
from gates.settings.run import Settings

if TYPE_CHECKING:
    from gates.formats.base import Weight
    from gates.formats.plugin import Plugged

AS_STORED = "bf16"
"""The format that leaves a checkpoint's weights as they are, a quantized one's codes included."""

BUILT_IN = {
    "bf16": "bf16:Bf16",
    "row_fp8": "row_fp8:RowFp8",
    "block_fp8": "block_fp8:BlockFp8",
    "fp8_int4": "fp8_int4:Fp8Int4",
    "lossless12": "lossless12:Lossless12",
    "tile_fp8": "tile_fp8:TileFp8",
    "nvfp4": "nvfp4:Nvfp4",
    "int8": "integers:Int8",
    "int4": "integers:Int4",
    "mxfp4": "mxfp4:Mxfp4",
}
"""Each one's module in this package, and its class."""

ENTRY_POINTS = "gates.formats"
REFINED_ROWS = 128

# The most that rounding gives one product, in relative L2: about twice what it gives a real model's.
BF16_ERROR, INT8_ERROR, FP8_ERROR, FOUR_BIT_ERROR = 0.02, 0.03, 0.08, 0.25


class HeadFormat(NamedTuple):
    matrices: tuple[str, ...]
    """The format that scores every row, then the one that scores some again."""
    keeps_argmax: bool = False
    exact_rows: str | None = None
    """The end of "It scores exactly only the rows …"."""
    rounds_input: bool = False


HEAD_ONLY = {
    "w8a8_fp8": HeadFormat(("row_fp8",), rounds_input=True),
    "refined_fp8": HeadFormat(("block_fp8", AS_STORED), False, f"with the {REFINED_ROWS} best scores"),
    "certified_fp8": HeadFormat(("block_fp8", AS_STORED), True, "that could still win"),
}

_plugged: dict[str, type["Plugged"]] = {}


@cache
def _installed(*path: str) -> EntryPoints:
    """Each look reads the metadata of every package on the path."""
    return entry_points(group=ENTRY_POINTS)


def weight_formats() -> list[str]:
    """The names that a role may take, import paths aside."""
    return list(dict.fromkeys([*BUILT_IN, *sorted(_installed(*sys.path).names)]))


def find_format(name: str) -> type["Weight"]:
    """It may import the user's code, so `name` must come from the config, and never from a checkpoint."""
    if name in BUILT_IN:
        return pkgutil.resolve_name(f"gates.formats.{BUILT_IN[name]}")
    if name not in _plugged:
        _require_names({"format": name})
    return _plugged[name]


def head_matrices(name: str) -> tuple[str, ...]:
    """The weight formats that a head holds."""
    return HEAD_ONLY[name].matrices if name in HEAD_ONLY else (name,)


def expected_error(label: str) -> float:
    """The most that its rounding gives one product. A label may be a checkpoint's, and imports no code."""
    if "+" in label:
        return sum(map(expected_error, label.split("+")))
    if (name := head_matrices(label)[0]) in BUILT_IN or name in _plugged:
        return find_format(name).error
    if variant := re.fullmatch(r"(int[48])(_row|_g\d+)?(_zp)?(_reordered)?", label):
        return find_format(variant[1]).error * (2 if label.startswith("int4_row") else 1)
    if integer := re.match(r"gguf_q([5-8])_", label):  # each further bit halves the step
        return max(BF16_ERROR, FOUR_BIT_ERROR / 2 ** (int(integer[1]) - 4))
    if re.fullmatch(r"q8_[0k] inputs", label):
        return INT8_ERROR
    return FP8_ERROR if re.fullmatch(r"fp8_\w+(x\w+| inputs)", label) else FOUR_BIT_ERROR


def is_lossless(label: str) -> bool:
    """Whether it keeps every bf16 value. A user's format is never taken to."""
    return all(part in BUILT_IN and find_format(part).lossless for part in label.split("+"))


def source_digest(name: str) -> str | None:
    """A hash of the source of a user's format, as it was imported."""
    return None if name in BUILT_IN or name in HEAD_ONLY else find_format(name).source_digest


def require_formats(settings: Settings) -> None:
    require_policy_formats(settings.policy, "policy")
    require_policy_formats(settings.baseline, "baseline")
    if not settings.search.formats:
        choices = ", ".join([*weight_formats(), *HEAD_ONLY])
        raise InputError(f"search.formats is empty. List some of: {choices}.")
    for name in settings.search.formats:
        _require_names({"search.formats": name}, *HEAD_ONLY)


def require_policy_formats(policy: Policy, key: str) -> None:
    """`key` is `policy` or `baseline`, so that messages name a real override."""
    names = {f"{key}.weights.{role}": name for role, name in vars(policy.weights).items() if name is not None}
    for layer, formats in policy.layers.items():
        names |= {f"{key}.layers.{layer}.{role}": name for role, name in formats.items()}
    _require_names(names)
    _require_names({f"{key}.head": policy.head}, *HEAD_ONLY)
    if policy.kernels == "vendor" and policy.head in HEAD_ONLY:
        raise InputError(
            f"{key}.head={policy.head} exists only in the project's kernels. "
            f"Set {key}.kernels=invariant, or choose another head."
        )


def _was_reloaded(definition: type) -> bool:
    """Whether the class was defined anew since an earlier run in this process, as by `importlib.reload`."""
    return getattr(sys.modules.get(definition.__module__), definition.__name__, definition) is not definition


def _require_names(names: dict[str, str], *head_only: str) -> None:
    """`names` maps a setting to its value. Users' formats among them are loaded."""
    installed = _installed(*sys.path)
    for setting, name in names.items():
        paths = {f"{entry.module}.{entry.attr}" for entry in installed if entry.name == name}
        shipped = name in (*BUILT_IN, *head_only)
        if len(paths) + shipped > 1:
            raise InputError(
                f"{setting}={name} names several formats. Rename the entry point of "
                f"{' or '.join(sorted(paths))}, or give an import path."
            )
        if not (shipped or paths or (isinstance(name, str) and "." in name)):
            raise InputError(
                f"{setting}={name} is not valid. Choose one of: "
                f"{', '.join([*weight_formats(), *head_only])}. Your own format goes by its import path."
            )
        if not shipped and (name not in _plugged or _was_reloaded(_plugged[name].definition)):
            from gates.formats.plugin import plug

            _plugged[name] = plug(name, paths.pop() if paths else name, setting)
