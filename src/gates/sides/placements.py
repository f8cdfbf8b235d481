"""What a policy asks of each matrix, and how an engine's account of that goes into a result."""

from collections.abc import Sequence

from gates.engines.protocols import Engine, Placement
from gates.results.result import PlacementResult
from gates.settings.policy import ROLES, Policy

Place = tuple[str, int | None, str]
"""(role, layer, phase). The head's layer is None."""


def place_of(placement: Placement) -> Place:
    return placement.role, placement.layer, placement.phase


def asked_formats(policy: Policy, layer_count: int) -> dict[Place, str]:
    matrices: dict[tuple[str, int | None], str] = {
        (role, layer): policy.format_of(role, layer) for layer in range(layer_count) for role in ROLES
    }
    matrices["head", None] = policy.head
    asked: dict[Place, str] = {}
    for (role, layer), name in matrices.items():
        asked[role, layer, "prefill"] = "bf16" if policy.prefill == "bf16" else name
        asked[role, layer, "decode"] = name
    return asked


def is_dequantized(engine: Engine) -> bool:
    return any(placement.dequantized for placement in engine.placements)


def placement_notes(side: str, placements: Sequence[Placement]) -> list[str]:
    """One sentence for each distinct note, with the matrices that it concerns."""
    matrices: dict[str, dict[tuple[str, int | None], None]] = {}
    for each in placements:
        if each.note:
            matrices.setdefault(each.note, {})[each.role, each.layer] = None
    return [
        f"In the {side}, {', '.join(dict.fromkeys(role for role, _ in found))} "
        f"({len(found)} {'matrix' if len(found) == 1 else 'matrices'}): {note.rstrip('.')}."
        for note, found in matrices.items()
    ]


def group_placements(placements: Sequence[Placement]) -> list[PlacementResult]:
    groups: dict[tuple[object, ...], PlacementResult] = {}
    for each in placements:
        key = (each.role, each.phase, each.requested, each.format, each.kernel, each.dequantized, each.note)
        if key not in groups:
            groups[key] = {
                "role": each.role,
                "phase": each.phase,
                "layers": [],
                "requested": each.requested,
                "format": each.format,
                "kernel": each.kernel,
                "dequantized": each.dequantized,
                "note": each.note,
            }
        if each.layer is not None and each.layer not in groups[key]["layers"]:
            groups[key]["layers"].append(each.layer)
    return list(groups.values())
