"""One run's result -> its document."""

import json

from gates.common.text import MIB, MISSING, counted, number, percent, ranges
from gates.report import outcome
from gates.report.document import (
    Block,
    Chart,
    Command,
    Document,
    Line,
    Paragraph,
    Point,
    Section,
    Span,
    Table,
)
from gates.report.gate import gate_sections
from gates.report.search import search_sections
from gates.report.trace import trace_sections
from gates.results.check import SIDES
from gates.results.export import Export, ServeCommands
from gates.results.rank import Rank
from gates.results.result import PlacementResult, Result
from gates.results.trace import Trace

ROWS_ON_SCREEN = 8
_KEPT_BY_PLUGIN = (
    "With gates installed beside it, vLLM can serve these weights. Every weight keeps its bits, but sums run "
    "in another order than in cuBLAS, so some tokens will differ from stock vLLM's."
)


def run_document(result: Result, brief: bool = False) -> Document:
    """The report of one run. `brief` gives the short form for the terminal."""
    sections: list[Section] = []
    if result["gates"]:
        sections += gate_sections(result, brief)
    if trace := result.get("trace"):
        kept_going = outcome.setting(result, "trace", "keep_going") == "True"
        sections += trace_sections(trace, brief, by_layer=kept_going or not brief)
    if rank := result.get("rank"):
        sections += rank_sections(rank, brief)
    sections += search_sections(result, brief)
    if "export" in result:
        sections.append(_export_section(result["export"]))
    if "plugin" in result:
        sections.append(
            Section("Serve it in vLLM", [Paragraph(_KEPT_BY_PLUGIN), *_commands(result["plugin"])])
        )
    if not brief:
        sections += [_placements_section(result), _origin_section(result)]
    return Document(
        title=outcome.title(result),
        outcome=outcome.outcome(result),
        headline=outcome.headline(result),
        summary=result["summary"],
        notes=result["notes"],
        warnings=result.get("warnings", []),
        sections=[section for section in sections if section.blocks],
    )


def trace_document(trace: Trace) -> Document:
    """For a trace made through the Python API, which has no result around it."""
    word = "aligned" if trace["aligned"] else "diverged"
    reference, candidate = trace["reference"], trace["candidate"]
    devices = " and ".join(dict.fromkeys((reference["device"], candidate["device"])))
    failure = trace["first_failure"]
    kept_going = failure is not None and any(
        (error["op"], error["layer"]) != (failure["op"], failure["layer"]) and not error["passed"]
        for error in trace["by_layer"]
    )
    return Document(
        title=f"{candidate['name']} against {reference['name']}",
        outcome=Span(f"TRACE {word.upper()}", outcome.STYLES[word]),
        headline=f"on {devices}",
        summary=trace["summary"],
        notes=trace["notes"],
        sections=[section for section in trace_sections(trace, True, kept_going) if section.blocks],
    )


def _export_section(export: Export) -> Section:
    formats = ", ".join(f"{count} in {name}" for name, count in export["formats"].items())
    contents = f" holds {export['bytes'] / MIB:,.1f} MiB. Its matrices: {formats}."
    return Section("Exported", [Paragraph([Span(export["path"], "code"), contents]), *_commands(export)])


def _commands(given: ServeCommands) -> list[Command]:
    return [Command("Serve it", given["serve_command"]), Command("Gate that server", given["gate_command"])]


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
    if (activations := placed.get("activations", "bf16")) != "bf16":
        remarks.append(f"inputs in {activations}")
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
    if "date" in result:
        rows.append(["date", result["date"]])
    if "commit" in result:
        rows.append(["commit", Span(result["commit"], "code")])
    if labels := result["config"].get("labels"):
        rows.append(["labels", json.dumps(labels, ensure_ascii=False)])
    if "seconds" in result:
        rows.append(["time", f"{result['seconds']:,.1f} s"])
    return Section("This run", [Table([], rows, "ll")] if rows else [])


def rank_sections(rank: Rank, brief: bool) -> list[Section]:
    if not rank["parts"]:
        return []
    shown = slice(ROWS_ON_SCREEN if brief else None)
    total = sum(part["cost"] or 0 for part in rank["parts"])

    def cells(cost: float | None) -> list[Line]:
        return [_kl(cost), percent(cost / total) if cost is not None and total else MISSING]

    parts = [
        [
            part["role"],
            "" if part["layer"] is None else str(part["layer"]),
            _kl(part["mean_kl"]),
            *cells(part["cost"]),
        ]
        for part in rank["parts"][shown]
    ]
    roles = [[each["role"], *cells(each["cost"])] for each in rank["by_role"]]
    layers = [[str(each["layer"]), *cells(each["cost"])] for each in rank["by_layer"][shown]]
    by_layer: list[Block] = [_chart(rank), Table(["layer", "cost", "share"], layers, "rrr")]
    method = (
        f"Each part ran alone in the baseline, over {counted(rank['steps'], 'step')} of "
        f"{counted(len(rank['prompts']), 'prompt')}. Its cost is its mean KL less the "
        f"{number(rank['rounding_floor'])} that rounding alone gives."
    )
    by_part = Table(["part", "layer", "mean KL", "cost", "share"], parts, "lrrrr")
    return [
        Section("Cost by role", [Table(["role", "cost", "share"], roles, "lrr")]),
        Section("Cost by layer", by_layer if layers else []),
        Section("Cost by part", [Paragraph(method), by_part]),
    ]


def _kl(value: float | None) -> str:
    return "not finite" if value is None else number(value)


def _chart(rank: Rank) -> Chart:
    lines: dict[str, list[Point]] = {}
    for part in sorted(rank["parts"], key=lambda part: part["layer"] or 0):
        if part["layer"] is not None and part["mean_kl"] is not None:
            lines.setdefault(part["role"], []).append(Point(part["layer"], part["mean_kl"]))
    floor = ("rounding floor", rank["rounding_floor"])
    return Chart("layer", "mean KL (nats)", lines, log_y=True, y_limit=floor)
