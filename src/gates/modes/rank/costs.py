"""Each part's KL -> the ranking, and what it says."""

import math
from collections.abc import Iterable, Mapping

from gates.common.text import counted
from gates.engines.swaps import Part
from gates.results.rank import Rank, RankedPart
from gates.results.trace import place_name

# Independent errors add up in KL. A part that costs this many times the whole is not such an error.
BEYOND_WHOLE = 3
# Only the head's input is rounded after these, so they do not have the floor.
_LAST = ("final_norm", "head")


def rank_of(
    measured: Mapping[Part, float | None], whole: float | None, floor: float, prompts: list[int], steps: int
) -> Rank:
    parts: list[RankedPart] = []
    for (role, layer), kl in measured.items():
        cost = kl if kl is None or role in _LAST else max(kl - floor, 0.0)
        parts.append({"role": role, "layer": layer, "mean_kl": kl, "cost": cost})
    parts.sort(key=lambda part: (_order(part["cost"]), _order(part["mean_kl"])))
    roles = {part["role"]: _sum(each for each in parts if each["role"] == part["role"]) for part in parts}
    layers = {
        part["layer"]: _sum(each for each in parts if each["layer"] == part["layer"])
        for part in parts
        if part["layer"] is not None
    }
    return {
        "prompts": prompts,
        "steps": steps,
        "rounding_floor": floor,
        "mean_kl": whole,
        "parts": parts,
        "by_role": [
            {"role": each, "cost": roles[each]} for each in sorted(roles, key=lambda r: _order(roles[r]))
        ],
        "by_layer": [
            {"layer": each, "cost": layers[each]} for each in sorted(layers, key=lambda n: _order(layers[n]))
        ],
    }


def _order(cost: float | None) -> float:
    return -math.inf if cost is None else -cost


def _sum(parts: Iterable[RankedPart]) -> float | None:
    costs = [part["cost"] for part in parts]
    return None if None in costs else math.fsum(cost or 0 for cost in costs)


def summary_of(rank: Rank) -> str:
    if not rank["parts"]:
        return "No part differs from the baseline's in prefill, so there is nothing to rank."
    top, count = rank["parts"][0], counted(len(rank["parts"]), "differing part")
    name, cost, total = place_name(top["role"], top["layer"]), top["cost"], _sum(rank["parts"])
    whole = "logits that are not finite" if rank["mean_kl"] is None else f"a mean KL of {rank['mean_kl']:.3g}"
    if cost is None or total is None:
        found = f"{name} alone gives logits that are not finite"
    elif cost == 0:
        found = "none alone costs more than rounding does"
    else:
        found = f"{name} costs the most: {cost:.3g}, or {cost / total:.0%} of their sum"
    return f"Of {count}, {found}. The whole candidate has {whole}."


def warnings_of(rank: Rank) -> list[str]:
    whole = rank["mean_kl"]
    # Over many parts the floor's own scatter adds up too, so only the costliest is held against the whole.
    top = rank["parts"][0]["cost"] if rank["parts"] else None
    if whole is None or top is None or top <= BEYOND_WHOLE * max(whole, rank["rounding_floor"]):
        return []
    return [
        "One part alone costs far more than the whole candidate, so parts make up for each other, as where a "
        "quantizer has moved scales between a norm and a matrix. Their costs then do not show what hurts."
    ]
