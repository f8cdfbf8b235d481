"""Results -> terminal, JSON, CSV, JUnit, Markdown and HTML. Nothing here imports torch."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from gates.common.files import write_together
from gates.report.csv_files import summary_csv, throughput_csv
from gates.report.html import to_html
from gates.report.junit import to_junit
from gates.report.markdown import to_markdown
from gates.report.run import run_document, trace_document
from gates.report.search import search_files
from gates.report.summary import summary_document
from gates.report.terminal import print_document
from gates.results.result import NamedResult, Result, throughput_of
from gates.results.search import SEARCH_FILES
from gates.results.trace import Trace

RUN_FILES = ("result.json", "junit.xml", "summary.md", "report.html", "throughput.csv")
SUMMARY_FILES = ("junit.xml", "summary.csv", "summary.md", "report.html")


def write_run(result: Result, folder: Path) -> None:
    """result.json comes last: where it is there, so are the other files, and they are of the same run."""
    # A gate leaves a search's files alone, as it may have taken its policy from one of them.
    for name in RUN_FILES + (SEARCH_FILES if result["mode"] == "search" else ()):
        (folder / name).unlink(missing_ok=True)
    document = run_document(result)
    texts = {"throughput.csv": throughput_csv(result)} if throughput_of(result) else {}
    texts |= search_files(result)
    texts |= {
        "report.html": to_html(document),
        "summary.md": to_markdown(document),
        "junit.xml": to_junit([NamedResult(document.title, folder, result)]),
        "result.json": _to_json(result),
    }
    write_together(folder, texts)


def print_run(result: Result, folder: Path | None = None) -> None:
    print_document(run_document(result, brief=True), folder)


def print_trace(trace: Trace) -> None:
    print_document(trace_document(trace))


def write_summary(jobs: Sequence[NamedResult], folder: Path) -> None:
    """`jobs` holds at least one."""
    document = summary_document(jobs, folder)
    texts = {
        "report.html": to_html(document),
        "summary.md": to_markdown(document),
        "summary.csv": summary_csv(jobs),
        "junit.xml": to_junit(jobs),
    }
    write_together(folder, texts)


def print_summary(jobs: Sequence[NamedResult], folder: Path | None = None) -> None:
    print_document(summary_document(jobs, brief=True), folder)


def _to_json(result: Result) -> str:
    """Indented, but with each list of numbers on one line. No JSON string holds a raw line break."""
    text = json.dumps(result, indent=2, allow_nan=False)
    return re.sub(r"\[\n([-+.,\deE\s]+)\]", lambda match: f"[{' '.join(match[1].split())}]", text) + "\n"
