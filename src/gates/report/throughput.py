"""The table of speeds and memory."""

from typing import cast

from gates.common.text import MISSING, number, percent, size, times
from gates.report.document import Block, Line, Paragraph, Section, Span, Table
from gates.results.check import SIDES
from gates.results.result import Result, throughput_of
from gates.results.throughput import Memory, ServedTiming, ThroughputCheck, Timing, format_bytes, held_wider


def throughput_section(result: Result, brief: bool) -> Section:
    check = throughput_of(result)
    if check is None:
        return Section("Throughput and memory", [])
    notes = [note for note in check["notes"] if note not in result["notes"]]
    if check["candidate"]["peak_bytes"] is None:
        footnote = [Paragraph(Span(" ".join(notes), "dim"))] if notes and not brief else []
        return Section("Throughput", [*_served_blocks(check), *footnote])
    memory = _memory_rows(cast(Memory, check["baseline"]), check["candidate"])
    columns = ["", "baseline", "candidate", "ratio", "of bandwidth" if check["timings"] else ""]
    blocks: list[Block] = [Table(columns, _speed_rows(check) + memory, "lrrrr")]
    if check["timings"] and not brief:
        first = check["timings"][0]
        notes.insert(
            0,
            f"Speeds are medians of {first['repeats']} repeats, for all rows together, and ± is half of "
            "their range. The share of the device's measured bandwidth is the baseline's / the candidate's.",
        )
    if notes:
        blocks.append(Paragraph(Span(" ".join(notes), "dim")))
    return Section("Throughput and memory", blocks)


def _pairs(check: ThroughputCheck) -> dict[tuple[str, int, int], dict[str, Timing]]:
    pairs: dict[tuple[str, int, int], dict[str, Timing]] = {}
    for timing in check["timings"]:
        pairs.setdefault((timing["phase"], timing["batch"], timing["context"]), {})[timing["side"]] = timing
    return pairs


def _speed_rows(check: ThroughputCheck) -> list[list[Line]]:
    rows: list[list[Line]] = []
    for (phase, batch, _), pair in _pairs(check).items():
        baseline, candidate = pair["baseline"], pair["candidate"]
        shares = [timing["bandwidth_share"] for timing in (baseline, candidate)]
        rows.append(
            [
                f"{phase} tok/s, batch {batch}",
                _speed(baseline),
                _speed(candidate),
                times(candidate["speedup"]),
                "" if shares == [None, None] else " / ".join(percent(share, 0) for share in shares),
            ]
        )
    return rows


def _speed(timing: Timing) -> Line:
    return [number(timing["tokens_per_second"]), Span(f" ±{timing['spread'] / 2:.1%}", "dim")]


def _latency(timing: Timing) -> Line:
    served = cast(ServedTiming, timing)
    return [number(1000 * served["latency_seconds"]), Span(f" ±{served['latency_spread'] / 2:.1%}", "dim")]


def _served_blocks(check: ThroughputCheck) -> list[Block]:
    """The table of a server's latencies and speeds. A side that was not timed shows dashes."""
    rows: list[list[Line]] = []
    for (phase, batch, _), pair in sorted(_pairs(check).items(), key=lambda each: each[0][1]):
        wait = "ms to the first token" if phase == "prefill" else "ms for each token"
        ratio = times(pair["candidate"]["speedup"]) if len(pair) == len(SIDES) else MISSING
        for label, cell, last in ((wait, _latency, ""), (f"{phase} tok/s", _speed, ratio)):
            cells = [cell(pair[side]) if side in pair else MISSING for side in SIDES]
            rows.append([f"{label}, {batch} at once", *cells, last])
        shares = [cast(ServedTiming, pair.get(side, {})).get("acceptance") for side in SIDES]
        if shares != [None, None]:
            rows.append(
                [f"drafted tokens accepted, {batch} at once", *(percent(each, 0) for each in shares), ""]
            )
    return [Table(["", *SIDES, "ratio"], rows, "lrrr")] if rows else []


def _memory_rows(baseline: Memory, candidate: Memory) -> list[list[Line]]:
    measured = baseline["peak_measured"] and candidate["peak_measured"]
    wider = held_wider(baseline) or held_wider(candidate)

    def row(label: str, before: int, after: int, comparable: bool = not wider) -> list[Line]:
        return [
            label,
            size(before),
            size(after),
            times(after / before) if before and comparable else MISSING,
            "",
        ]

    in_formats = row("weights in their formats", format_bytes(baseline), format_bytes(candidate), True)
    return [
        *([in_formats] if wider else []),
        row("weights held", baseline["weight_bytes_held"], candidate["weight_bytes_held"]),
        row("weights read per step", baseline["weight_bytes_read"], candidate["weight_bytes_read"]),
        row(
            "peak memory" + ("" if measured else ", estimated"),
            baseline["peak_bytes"],
            candidate["peak_bytes"],
        ),
    ]
