"""The part of a sweep's report that says which candidate to ship, and plots the trade-off."""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

from gates.common.text import MIB, number, size, times
from gates.report import outcome
from gates.report.document import Block, Chart, Line, Paragraph, Point, Section, Span, Table
from gates.results.choice import Candidate, Figure, fastest, front, smallest
from gates.results.result import Result, quality_of

Group = Sequence[Candidate]


def choice_section(groups: Sequence[Group], labels: Sequence[str]) -> Section:
    blocks: list[Block] = []
    for group in (each for each in groups if len(each) > 1):
        if rows := list(_winners(group, labels)):
            if len(groups) > 1:
                blocks.append(Paragraph(f"Among {_names(group, labels)}:"))
            blocks.append(Table([], rows, "lll"))
    if len(groups) > 1:
        sentence = "Only jobs with the same baseline and prompts are ranked together."
        blocks.append(Paragraph(Span(sentence, "dim")))
    return Section("Which to ship", blocks)


def _winners(group: Group, labels: Sequence[str]) -> Iterator[list[Line]]:
    def alike(winner: Candidate, figure: Callable[[Candidate], Figure | None]) -> str:
        own = figure(winner)
        others = [(each, figure(each)) for each in group if each.promoted and each is not winner]
        return _names([each for each, theirs in others if own and theirs and own.overlaps(theirs)], labels)

    if best := smallest(group):
        facts = size(best.size) + (f", mean KL {number(best.kl.value)}." if best.kl else ".")
        if same := _names([e for e in group if e.promoted and e is not best and e.size == best.size], labels):
            facts += f" As small: {same}."
        if close := alike(best, lambda each: each.kl):
            facts += f" Its KL cannot be told from that of {close}."
        yield ["Smallest promoted", Span(labels[best.job], "good"), facts]
    if best := fastest(group):
        facts = f"{times(cast(Figure, best.speedup).value)} the baseline's decode at batch 1."
        if close := alike(best, lambda each: each.speedup):
            facts += f" Its speed cannot be told from that of {close}."
        yield ["Fastest promoted", Span(labels[best.job], "good"), facts]


def _names(group: Group, labels: Sequence[str]) -> str:
    return "; ".join(labels[each.job] for each in group)


def trade_off_charts(
    groups: Sequence[Group], results: Sequence[Result], labels: Sequence[str]
) -> list[Block]:
    """For each group, KL against size and against speed."""

    def chart(group: Group, axis: str, x: Callable[[Candidate], float | None], sign: int) -> Iterator[Chart]:
        points = {
            each: Point(
                across, each.kl.value, labels[each.job], styles[each.job], (each.kl.low, each.kl.high)
            )
            for each in group
            if each.kl and (across := x(each)) is not None
        }
        budgets = {_budget(results[each.job]) for each in points}
        budget = budgets.pop() if len(budgets) == 1 else None
        if points:
            yield Chart(
                axis,
                "mean KL (nats), with its 95% interval",
                points=list(points.values()),
                log_y=True,
                y_limit=None if budget is None else ("budget", budget),
                front=[points[each] for each in front(list(points), lambda each: sign * points[each].x)],
                marks={"good": "promoted", "warn": "inconclusive", "bad": "rejected"},
            )

    styles = [outcome.STYLES[outcome.verdict_word(each)] for each in results]
    blocks: list[Block] = []
    for group in groups:
        blocks += chart(group, "weights as shipped (MiB)", lambda each: each.size and each.size / MIB, 1)
        blocks += chart(
            group, "decode speed-up at batch 1", lambda e: e.speedup.value if e.speedup else None, -1
        )
    return blocks


def _budget(result: Result) -> float | None:
    if release := result["gates"].get("release"):
        return release["max_mean_kl"]
    quality = quality_of(result)
    metrics = quality["metrics"] if quality and quality["decides"] else []
    return next((each["limit"] for each in metrics if each["name"] == "mean_kl"), None)
