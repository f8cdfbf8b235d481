"""The table of speeds and memory."""

from gates.common.text import MISSING, number, percent, size, times
from gates.report.document import Block, Line, Paragraph, Section, Span, Table
from gates.results.result import Result
from gates.results.throughput import ThroughputCheck, Timing


def throughput_section(result: Result, brief: bool) -> Section:
    check = result["gates"].get("throughput")
    if check is None:
        return Section("Throughput and memory", [])
    columns = ["", "baseline", "candidate", "ratio", "of bandwidth" if check["timings"] else ""]
    blocks: list[Block] = [Table(columns, _speed_rows(check) + _memory_rows(check), "lrrrr")]
    notes = [note for note in check["notes"] if note not in result["notes"]]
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


def _speed_rows(check: ThroughputCheck) -> list[list[Line]]:
    pairs: dict[tuple[str, int, int], dict[str, Timing]] = {}
    for timing in check["timings"]:
        pairs.setdefault((timing["phase"], timing["batch"], timing["context"]), {})[timing["side"]] = timing
    rows: list[list[Line]] = []
    for (phase, batch, _), pair in pairs.items():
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


def _memory_rows(check: ThroughputCheck) -> list[list[Line]]:
    baseline, candidate = check["baseline"], check["candidate"]
    peak = (
        "peak memory"
        if baseline["peak_measured"] and candidate["peak_measured"]
        else "peak memory, estimated"
    )
    return [
        [label, size(before), size(after), times(after / before) if before else MISSING, ""]
        for label, before, after in (
            ("weights held", baseline["weight_bytes_held"], candidate["weight_bytes_held"]),
            ("weights read per step", baseline["weight_bytes_read"], candidate["weight_bytes_read"]),
            (peak, baseline["peak_bytes"], candidate["peak_bytes"]),
        )
    ]
