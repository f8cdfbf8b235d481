"""The sections of a gate run: its checks, where the tokens part, and what to do next."""

from gates.common.text import MISSING, number, percent, quoted, tail
from gates.report import outcome
from gates.report.document import (
    Block,
    Chart,
    Command,
    Line,
    Paragraph,
    Point,
    Section,
    SideBySide,
    Span,
    Table,
)
from gates.report.quality import depth_section, flip_kind, noise_section, quality_section, release_section
from gates.report.tasks import tasks_section
from gates.report.throughput import throughput_section
from gates.results.check import SideName
from gates.results.result import Divergence, Result

LISTED_ON_SCREEN = 7
DIFFERENCES_ON_SCREEN = 3
CONTEXT_ON_SCREEN = 50


def gate_sections(result: Result, brief: bool) -> list[Section]:
    """Every check shows in the first two sections. The others are empty where their check did not run."""
    if brief and outcome.failed_checks(result):
        return _rejection_on_screen(result)
    return [
        _checks_section(result, brief),
        _differences_section(result, brief),
        _divergence_section(result, brief),
        tasks_section(result, brief),
        release_section(result, brief),
        quality_section(result, brief),
        depth_section(result, brief),
        noise_section(result),
        routing_section(result, brief),
        throughput_section(result, brief),
        _next_section(result),
        *([] if brief else _prompt_sections(result)),
    ]


def _rejection_on_screen(result: Result) -> list[Section]:
    """What fits one screen: each check's status, the evidence of the first that failed, and one command."""
    checks, failed = outcome.checks(result), outcome.failed_checks(result)
    statuses: list[str | Span] = []
    for name, check in checks.items():
        if check["decides"]:
            statuses += [", " if statuses else "", f"{name} ", outcome.check_status(check)]
    causes = [
        Paragraph(each["summary"]) for each in failed.values() if each["summary"] not in result["summary"]
    ]

    differences = _differences_section(result, brief=True).blocks
    tables = [_first_rows(block) for block in differences if isinstance(block, Table)]
    figures = {"quality": quality_section, "release": release_section}.get(next(iter(failed)))
    tables += (
        [block for block in figures(result, True).blocks[:1] if isinstance(block, Table)] if figures else []
    )
    if next(iter(failed)) == "tasks":
        tables += [block for block in tasks_section(result, True).blocks if isinstance(block, Table)]
    commands = [
        block for block in (*differences, *_next_section(result).blocks) if isinstance(block, Command)
    ]
    # The noise floor neither changes the verdict nor finds its cause, so any other command comes first.
    commands.sort(key=lambda command: command.text.endswith("gate.noise_floor=true"))
    return [
        Section("Checks", [Paragraph(statuses), *causes]),
        Section("Cause", [*tables, *_divergence_section(result, brief=True).blocks]),
        noise_section(result),  # only where it was asked for
        Section("To look further", commands[:1]),
    ]


def _first_rows(differences: Table) -> Table:
    rows = list(differences.rows[:DIFFERENCES_ON_SCREEN])
    if more := len(differences.rows) - len(rows):
        rows.append(["", "", Span(f"and {more} more in the reports", "dim"), ""])
    return Table(differences.columns, rows, differences.align)


def _checks_section(result: Result, brief: bool) -> Section:
    rows: list[list[Line]] = [
        [
            name,
            outcome.check_status(check),
            "see below" if brief and check["summary"] == result["summary"] else check["summary"],
        ]
        for name, check in outcome.checks(result).items()
        if not (brief and name == "throughput" and not check["decides"])  # its table says as much
    ]
    return Section("Checks", [Table([], rows, "lll")])


def _differences_section(result: Result, brief: bool) -> Section:
    """The `differences` of any check. The screen leaves out those that it shows elsewhere."""
    rows: list[list[Line]] = []
    commands = []
    for name, check in outcome.checks(result).items():
        shown = " ".join([check["summary"], *result.get("warnings", [])]) if brief else ""
        for found in check.get("differences", []):
            allowed = Span("allowed" * (found["name"] in check.get("allowed", [])), "dim")
            if found["summary"] not in shown:
                rows.append([name, found["name"], found["summary"], allowed])
            if found.get("command"):
                commands.append(Command(f"Repeat {found['name']}", found["command"]))
    return Section("Differences", [Table([], rows, "llll"), *commands] if rows else commands)


def _divergence_section(result: Result, brief: bool) -> Section:
    blocks: list[Block] = []
    check = result["gates"].get("tokens")
    if check and check["first_divergence"] and (check["decides"] or not brief):
        blocks += _first_divergence(result, check["first_divergence"], brief)
        if brief:
            blocks += _diverged_prompts(result)
    if "explanation" in result:
        blocks.append(Paragraph(result["explanation"]["sentence"]))
    return Section("Where the tokens part", blocks)


def _first_divergence(result: Result, divergence: Divergence, brief: bool) -> list[Block]:
    place = f"First divergence: prompt {divergence['prompt']}, step {divergence['step']}"
    if divergence["margin"] is not None:
        place += f", baseline's margin {number(divergence['margin'])}"
    if divergence["kind"]:
        place += f" ({flip_kind(divergence['kind']).text})"
    context = tail(divergence["context"], CONTEXT_ON_SCREEN) if brief else divergence["context"]
    rows: list[list[Line]] = [
        [Span("after", "dim"), Span(quoted(context), "code")],
        [Span("baseline", "dim"), _token(divergence, "baseline")],
        [Span("candidate", "dim"), _token(divergence, "candidate")],
    ]
    if result.get("redacted"):
        return [Paragraph(place)]
    index = divergence["prompt"]
    return [Paragraph(place), SideBySide({index: result["prompts"][index]}, otherwise=Table([], rows, "ll"))]


def _token(divergence: Divergence, side: SideName) -> Line:
    if side == "baseline":
        token, text = divergence["baseline_token"], divergence["baseline_text"]
    else:
        token, text = divergence["candidate_token"], divergence["candidate_text"]
    if token is None:
        return "no token: logits not finite" if divergence["reason"] == "not_finite" else "had ended"
    return [Span(quoted(text or ""), "code"), Span(f" id {token}", "dim")]


def _diverged_prompts(result: Result) -> list[Block]:
    found = [prompt["divergence"] for prompt in result["prompts"] if prompt["divergence"]]
    if len(found) < 2:
        return []
    places = " ".join(f"{each['prompt']}:{each['step']}" for each in found[:LISTED_ON_SCREEN])
    rest = f" and {len(found) - LISTED_ON_SCREEN:,} more" if len(found) > LISTED_ON_SCREEN else ""
    return [Paragraph([Span("Diverged (prompt:step) ", "dim"), places + rest])]


def _next_section(result: Result) -> Section:
    steps = result["explanation"]["next_steps"] if "explanation" in result else []
    return Section("To look further", [Command(step["purpose"], step["command"]) for step in steps])


def _prompt_sections(result: Result) -> list[Section]:
    rows: list[list[Line]] = [
        [
            Span(str(found["prompt"]), link=f"#prompt-{found['prompt']}"),
            str(found["step"]),
            Span(quoted(tail(found["context"], CONTEXT_ON_SCREEN)), "code"),
            _token(found, "baseline"),
            _token(found, "candidate"),
            number(found["margin"]),
            flip_kind(found["kind"]) if found["kind"] else MISSING,
        ]
        for prompt in result["prompts"]
        if (found := prompt["divergence"])
    ]
    prompts = dict(enumerate(result["prompts"])) if "tokens" in outcome.checks(result) else {}
    columns = ["prompt", "step", "after", "baseline", "candidate", "margin", "kind"]
    table = Table(columns, rows, "rrlllrl")
    if result.get("redacted"):
        table, prompts = table.without("after", "baseline", "candidate"), {}
    return [
        Section("Prompts that diverge", [table] if rows else []),
        Section("Both texts", [SideBySide(prompts, anchors=True)] if prompts else []),
    ]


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
