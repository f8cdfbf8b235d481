"""Experts that a file stacks in one tensor, of any family, shown as if each were stored alone."""

import re
from collections.abc import Callable

from gates.checkpoint.safetensors.layouts import CODES
from gates.checkpoint.safetensors.shards import Shards, TensorInfo

_STACKED = re.compile(
    r"(?P<stack>(?P<block>.+?)\.(?:experts\.(?P<leaf>(?:gate_up|gate|up|down)_proj)"
    r"|(?P<linear>(?:input|output)_linear)))(?:(?P<joint>[._])(?P<part>\w+))?"
)
_OWN_WORD = ("weight", "input", "activation")
_ONE_FOR_ALL = ("weight_shape", "weight_g_idx", "g_idx")


def unstacked(
    shards: Shards, only: Callable[[str], bool] = lambda stack: True
) -> tuple[Shards, dict[str, str]]:
    """The same files with a module for each expert, and the stack that each such module is a part of.

    `mlp.experts.gate_up_proj_scale_inv` becomes `mlp.experts.0.gate_up_proj.weight_scale_inv` and so on.
    Biases stay stacked, and so does each stack that `only` rejects.
    """
    found = {name: match for name in shards.entries if (match := _STACKED.fullmatch(name))}
    found = {name: match for name, match in found.items() if not name.endswith("_bias")}
    counts = {
        match["stack"]: shape[0]
        for name, match in found.items()
        if _part(match) in CODES and len(shape := shards.entries[name].shape) == 3 and all(shape)
        if only(match["stack"])
    }
    entries = {name: entry for name, entry in shards.entries.items() if name not in found}
    stacks = {}
    for name, match in found.items():
        count, part = counts.get(match["stack"], 0), _part(match)
        modules = [
            f"{match['block']}.experts.{each}.{match['leaf'] or match['linear']}" for each in range(count)
        ]
        # A tensor that another would hide stays as it is, for its reader to refuse.
        if not modules or any(f"{module}.{part}" in entries for module in modules):
            entries[name] = shards.entries[name]
            continue
        for expert, module in enumerate(modules):
            entries[f"{module}.{part}"] = _share(shards.entries[name], part, expert, count)
            stacks[module] = match["stack"]
    return shards.showing(entries), stacks


def _part(match: re.Match[str]) -> str:
    """The tensor's name within an expert's module: `gate_up_proj_scale_inv` gives `weight_scale_inv`."""
    part = match["part"]
    if part is None:
        return "weight"
    return part if match["joint"] == "." or part.startswith(_OWN_WORD) else f"weight_{part}"


def _share(entry: TensorInfo, part: str, expert: int, count: int) -> TensorInfo:
    if part in _ONE_FOR_ALL and len(entry.shape) == 1:
        return entry.rows(1, 3) if (part, entry.shape) == ("weight_shape", (3,)) else entry
    if entry.shape[:1] != (count,):
        return entry
    return entry.rows(expert, expert + 1)._replace(shape=entry.shape[1:])
