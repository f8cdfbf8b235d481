"""The sections of the tasks check: both sides' accuracy, and the answers that changed."""

from gates.common.text import MISSING, percent, quoted, tail, times
from gates.report.document import Block, Line, Paragraph, Section, Span, Table
from gates.results.check import SIDES
from gates.results.result import Result
from gates.results.tasks import ChangedAnswer, TasksCheck

LOST_ON_SCREEN = 3
TEXT_ON_SCREEN, TEXT_ON_A_PAGE = 24, 300
_TEXTS = {
    "text": "prompt",
    "expected": "expected",
    "baseline_text": "baseline",
    "candidate_text": "candidate",
}


def tasks_section(result: Result, brief: bool) -> Section:
    if (check := result["gates"].get("tasks")) is None:
        return Section("Tasks", [])
    against = {
        "baseline": ["", "", ""],
        "candidate": [_count(check["lost"]), _count(check["gained"]), times(check["token_ratio"])],
    }
    rows: list[list[Line]] = [
        [
            side,
            percent(check[side]["accuracy"], 1),
            *against[side][:2],
            _count(check[side]["cut"]),
            _count(check[side]["output_tokens"]),
            against[side][2],
        ]
        for side in SIDES
    ]
    columns = [f"by {check['label']}", "accuracy", "lost", "gained", "cut off", "output tokens", "ratio"]
    table = Table(columns, rows, "lrrrrrr")
    if check["baseline"]["cut"] is None:
        table = table.without("cut off", "output tokens", "ratio")
    if brief and (check["passed"] or not check["decides"]):
        return Section("Tasks", [table])
    return Section("Tasks", [table, *_changes(check, brief)])


def _changes(check: TasksCheck, brief: bool) -> list[Block]:
    changed = check["changed"]
    if brief:
        changed = [each for each in changed if each["lost"]][:LOST_ON_SCREEN]
    if not changed:
        return []
    # A public copy and a logged sample have no texts.
    keys = list(_TEXTS) if any(each.get("text") for each in changed) else []
    keys = keys[1:] if brief else keys
    rows = [_row(each, keys, TEXT_ON_SCREEN if brief else TEXT_ON_A_PAGE) for each in changed]
    blocks: list[Block] = [
        Table(["", "", *map(_TEXTS.__getitem__, keys)] if keys else [], rows, "l" * len(rows[0]))
    ]
    if not brief and (more := check["lost"] + check["gained"] - len(rows)):
        blocks.append(Paragraph(Span(f"and {more:,} more", "dim")))
    return blocks


def _row(changed: ChangedAnswer, keys: list[str], length: int) -> list[Line]:
    texts = [Span(quoted(tail(str(changed.get(key, "")), length)), "code") for key in keys]
    return ["lost" if changed["lost"] else "gained", changed["name"], *texts]


def _count(value: int | None) -> str:
    return MISSING if value is None else f"{value:,}"
