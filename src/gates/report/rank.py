"""The sections of a ranking: the costliest parts, and the cost of each role and layer."""

from gates.common.text import MISSING, counted, number, percent
from gates.report.document import Block, Chart, Line, Paragraph, Point, Section, Table
from gates.results.rank import Rank

ROWS_ON_SCREEN = 8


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
