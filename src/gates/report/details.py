"""The sections that say what ran, on what: for files, since the screen has no room."""

from gates.common.text import ranges
from gates.report.document import Line, Section, Span, Table
from gates.results.result import SIDES, PlacementResult, Result


def detail_sections(result: Result) -> list[Section]:
    return [_placements_section(result), _origin_section(result)]


def _placements_section(result: Result) -> Section:
    rows: list[list[Line]] = []
    for side in SIDES:
        if side not in result:
            continue
        phases: dict[tuple[str, ...], list[str]] = {}
        for placed in result[side]["placements"]:
            key = (placed["role"], ranges(placed["layers"]), _format(placed), placed["kernel"])
            phases.setdefault(key, []).append(placed["phase"])
        rows += [[side, *key, ", ".join(names)] for key, names in phases.items()]
    columns = ["side", "role", "layers", "format", "kernel", "phase"]
    return Section("What ran", [Table(columns, rows, "llllll")] if rows else [])


def _format(placed: PlacementResult) -> str:
    remarks = ["dequantized"] if placed["dequantized"] else []
    if placed["requested"] != placed["format"]:
        remarks.append(f"the policy names {placed['requested']}")
    if placed["note"]:
        remarks.append(placed["note"])
    return placed["format"] + (f" ({'; '.join(remarks)})" if remarks else "")


def _origin_section(result: Result) -> Section:
    rows: list[list[Line]] = []
    for side in SIDES:
        if side in result:
            ran = result[side]
            cached = ", tokens from the cache" if ran.get("cached") else ""
            place = (
                f"{ran['policy']} from {ran['checkpoint']} on {ran['device_name']} ({ran['device']}){cached}"
            )
            rows += [[side, place], [f"{side}'s fingerprint", Span(ran["fingerprint"], "code")]]
    if "versions" in result:
        rows.append(["versions", ", ".join(f"{name} {each}" for name, each in result["versions"].items())])
    if "seconds" in result:
        rows.append(["time", f"{result['seconds']:,.1f} s"])
    return Section("This run", [Table([], rows, "ll")] if rows else [])
