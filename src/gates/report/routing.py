"""The section on a mixture's routing. The terminal has the run's note on it, and no more."""

from gates.common.text import percent
from gates.report.document import Block, Chart, Line, Point, Section, Table
from gates.results.result import Result


def routing_section(result: Result, brief: bool) -> Section:
    routing = result.get("routing")
    if routing is None or brief or not routing["choices"]:
        return Section("Routing", [])
    layers = routing["by_layer"]
    rows: list[list[Line]] = [
        [str(each["layer"]), f"{each['reached']:,}", percent(each["differing_share"])] for each in layers
    ]
    rows.append(
        ["all", f"{routing['reached']:,} of {routing['experts']:,}", percent(routing["differing_share"])]
    )
    blocks: list[Block] = [Table(["layer", "experts reached", "choices that differ"], rows, "rrr")]
    if routing["differing"]:
        points = [Point(each["layer"], 100 * (each["differing_share"] or 0)) for each in layers]
        blocks.insert(0, Chart("layer", "choices that differ (%)", {"both sides on the same tokens": points}))
    return Section("Routing", blocks)
