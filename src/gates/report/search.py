"""The sections and the files of a search."""

import shlex
from pathlib import Path

from gates.common.text import MIB, counted, number, one_line, percent, ranges, size
from gates.report import outcome
from gates.report.document import Block, Chart, Command, Line, Paragraph, Point, Section, Span, Style, Table
from gates.report.gate import gate_sections
from gates.report.ownership import with_checksum
from gates.results.result import Result
from gates.results.search import PLOT_FILE, Search, Trial, Winner, bytes_of, policy_yaml

MOST_SENSITIVE = 10


def search_sections(result: Result, brief: bool) -> list[Section]:
    if (search := result.get("search")) is None:
        return []
    chart = _chart(result, search)
    course = Section("Search", [Paragraph(_course(search)), *([chart] if chart else [])])
    trials = Section("Trials", [_trials_table(search)] if search["trials"] else [])
    winner = _winner_section(result, search)
    if brief:
        return [
            course,
            *([] if search["winner"] else [trials]),
            *_confirmation(result, search, brief),
            winner,
        ]
    return [course, winner, trials, _probes_section(search), *_confirmation(result, search, brief)]


def search_files(result: Result) -> dict[str, str]:
    """The plot and the winner's policy, by file name. A winner that was not confirmed has another name."""
    if (search := result.get("search")) is None:
        return {}
    from gates.report.charts import to_svg  # matplotlib is slow to import

    files = {PLOT_FILE: to_svg(chart)} if (chart := _chart(result, search)) else {}
    if winner := search["winner"]:
        header = [
            "Passed its confirmation." if search["outcome"] == "found" else "REJECTED: do not ship this.",
            f"{outcome.title(result)}, gate={outcome.setting(result, 'gate', 'name')}, {result['device']}",
            result["summary"],
        ]
        body = policy_yaml(winner["policy"])
        files[Path(winner["path"]).name] = with_checksum(
            "".join(f"# {one_line(line)}\n" for line in header) + body
        )
    return files


def _course(search: Search) -> str:
    spent = [
        counted(len(search["probes"]) + (search["rounding_floor"] is not None), "probe"),
        counted(len(search["trials"]), "trial"),
        *(["the confirmation"] if search["confirmation"] else []),
    ]
    return (
        f"{search['evaluations']:,} of {counted(search['budget'], 'evaluation')}: {', '.join(spent)}. "
        f"Searched on {counted(len(search['search_prompts']), 'prompt')}, "
        f"with {len(search['held_out_prompts']):,} held out."
    )


def _status(trial: Trial) -> Span:
    if trial["accepted"]:
        return Span("accepted", "good")
    return Span("too narrow", "warn") if trial["within_limits"] else Span("fails", "bad")


def _trials_table(search: Search) -> Table:
    rows: list[list[Line]] = [
        [
            str(index),
            size(bytes_of(trial, search["minimize"])),
            number(trial["mean_kl"]),
            percent(trial["top1_agreement"]),
            _status(trial),
            ", ".join(trial["problems"]),
        ]
        for index, trial in enumerate(search["trials"])
    ]
    return Table(["trial", search["minimize"], "mean KL", "top-1", "", ""], rows, "rrrrll")


def _winner_section(result: Result, search: Search) -> Section:
    if (winner := search["winner"]) is None:
        return Section("Winner", [])
    blocks: list[Block] = [_mix_table(result, winner)]
    if search["outcome"] == "found":
        blocks.append(Command("Use it with", shlex.quote(f"policy={winner['path']}")))
    else:
        blocks.append(Command("It was rejected, and is kept only for study", winner["path"]))
    return Section("Winner", blocks)


def _mix_table(result: Result, winner: Winner) -> Table:
    layers: dict[tuple[str, str], list[int]] = {}
    for placed in result["candidate"]["placements"]:
        if placed["phase"] == "decode":
            layers.setdefault((placed["role"], placed["format"]), []).extend(placed["layers"])
    roles = [*winner["policy"]["weights"], "head"]
    rows = [[role, name, ranges(found)] for (role, name), found in layers.items()]
    return Table(["role", "format", "layers"], sorted(rows, key=lambda row: roles.index(row[0])), "lll")


def _probes_section(search: Search) -> Section:
    probes = sorted(
        search["probes"], key=lambda probe: (probe["mean_kl"] is not None, -(probe["mean_kl"] or 0))
    )
    rows = [
        [
            probe["role"],
            ranges(probe["layers"]),
            ", ".join(dict.fromkeys(probe["formats"])),
            "not finite" if probe["mean_kl"] is None else number(probe["mean_kl"]),
        ]
        for probe in probes[:MOST_SENSITIVE]
    ]
    blocks: list[Block] = [Table(["changed alone", "layers", "format", "mean KL"], rows, "lllr")] * bool(rows)
    if (floor := search["rounding_floor"]) is not None:
        blocks.append(Paragraph(f"Rounding alone gives a mean KL of {number(floor)}."))
    return Section("The most sensitive matrices", blocks)


def _confirmation(result: Result, search: Search, brief: bool) -> list[Section]:
    if search["confirmation"] is None:
        return []
    lead = "The winner on the held-out prompts, numbered here from 0:"
    first, *others = gate_sections(result | search["confirmation"], brief)
    return [Section("Confirmation", [Paragraph(lead), *first.blocks]), *others]


def _chart(result: Result, search: Search) -> Chart | None:
    minimize, winner = search["minimize"], search["winner"]

    def point(trial: Trial, kl: float, label: str, style: Style) -> Point:
        return Point(bytes_of(trial, minimize) / MIB, kl, label, style)

    confirmation = search["confirmation"]
    held_out_kl = confirmation["gates"]["quality"]["mean_kl"] if confirmation else None
    verdict = f"winner, held out: {'passes' if search['outcome'] == 'found' else 'fails'}"
    labelled = winner["trial"] if winner and held_out_kl is None else None
    points = [
        point(trial, kl, verdict if index == labelled else "", _status(trial).style)
        for index, trial in enumerate(search["trials"])
        if (kl := trial["mean_kl"]) is not None
    ]
    if not points:
        return None
    if winner and held_out_kl is not None:
        points.append(point(search["trials"][winner["trial"]], held_out_kl, verdict, "info"))
    points.append(Point(bytes_of(search["baseline"], minimize) / MIB, 0, "baseline", "info"))
    gate = result["config"]["gate"]
    budget = gate.get(gate["name"], {}).get("max_mean_kl")
    limit = ("limit on mean KL", budget) if budget is not None else None
    axes = (f"weights {minimize} (MiB)", "mean KL (nats)")
    marks: dict[Style, str] = {"good": "passes", "warn": "passes too narrowly", "bad": "fails"}
    return Chart(*axes, points=points, log_y=True, y_limit=limit, marks=marks)
