"""One run's result -> its document."""

from gates.report import outcome
from gates.report.details import detail_sections
from gates.report.document import Document, Section, Span
from gates.report.gate import gate_sections
from gates.report.search import search_sections
from gates.report.trace import trace_sections
from gates.results.result import Result
from gates.results.trace import Trace, trace_of


def run_document(result: Result, brief: bool = False) -> Document:
    """`brief` is for the terminal, where all must fit one screen."""
    sections: list[Section] = []
    if result["gates"]:
        sections += gate_sections(result, brief)
    if trace := trace_of(result):
        kept_going = outcome.setting(result, "trace", "keep_going") == "True"
        sections += trace_sections(trace, brief, by_layer=kept_going or not brief)
    sections += search_sections(result, brief)
    if not brief:
        sections += detail_sections(result)
    return Document(
        title=outcome.title(result),
        outcome=outcome.outcome(result),
        headline=outcome.headline(result),
        summary=result["summary"],
        notes=result["notes"],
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
