"""Results -> terminal, JSON, CSV, JUnit, Markdown and HTML. Nothing here imports torch."""

import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gates.common.files import write_together
from gates.report.csv_files import summary_csv, throughput_csv
from gates.report.html import to_html
from gates.report.junit import to_junit
from gates.report.markdown import to_markdown
from gates.report.ownership import PUBLIC_RESULT, RESULT, foreign, remove_ours, require_free
from gates.report.run import run_document, trace_document
from gates.report.search import search_files
from gates.report.summary import summary_document
from gates.report.terminal import print_document
from gates.results.choice import comparable_groups
from gates.results.public import public
from gates.results.result import NamedResult, Result, throughput_of
from gates.results.search import SEARCH_FILES
from gates.results.trace import Trace

RUN_FILES = (RESULT, PUBLIC_RESULT, "junit.xml", "summary.md", "report.html", "throughput.csv")
SUMMARY_FILES = ("junit.xml", "summary.csv", "summary.md", "report.html")


def files_of(mode: str) -> tuple[str, ...]:
    """The files that a run replaces. A gate leaves a search's alone, as its policy may be one of them."""
    return RUN_FILES + (SEARCH_FILES if mode == "search" else ())


def write_run(result: Result, folder: Path) -> None:
    """Write a result and its reports. Only result.json and report.html get the users' traffic.

    The result comes last: where it is there, so are the other files, and they are of the same run.
    """
    remove_ours(folder, files_of(result["mode"]))
    shared = public(result)
    document = run_document(shared)
    texts = {"throughput.csv": throughput_csv(shared)} if throughput_of(shared) else {}
    texts |= search_files(shared)
    texts |= {
        "report.html": to_html(run_document(result)),
        "summary.md": to_markdown(document),
        "junit.xml": to_junit([NamedResult(document.title, folder, shared)]),
        PUBLIC_RESULT: _to_json(shared),
        RESULT: _to_json(result),
    }
    if result["verdict"] == "error":  # it goes wherever there is room
        texts = {name: text for name, text in texts.items() if not foreign(folder, [name])}
    require_free(folder, texts)
    write_together(folder, texts)


def for_screen(result: Result) -> Result:
    """The whole result for a person at a terminal, and the public copy for a log, even on CI's terminal."""
    interactive = sys.stdout is not None and sys.stdout.isatty() and not os.environ.get("CI")
    return result if interactive else public(result)


def print_run(result: Result, folder: Path | None = None) -> None:
    print_document(run_document(for_screen(result), brief=True), folder)


def print_trace(trace: Trace) -> None:
    print_document(trace_document(trace))


def write_summary(jobs: Sequence[NamedResult], folder: Path) -> None:
    """Write the reports of a sweep or a merge, from the public copies of at least one result."""
    groups = comparable_groups([job.result for job in jobs])
    jobs = [replace(job, result=public(job.result)) for job in jobs]
    document = summary_document(jobs, groups, folder)
    texts = {
        "report.html": to_html(document),
        "summary.md": to_markdown(document),
        "summary.csv": summary_csv(jobs),
        "junit.xml": to_junit(jobs),
    }
    require_free(folder, texts)
    write_together(folder, texts)


def print_summary(jobs: Sequence[NamedResult], folder: Path | None = None) -> None:
    groups = comparable_groups([job.result for job in jobs])
    jobs = [replace(job, result=for_screen(job.result)) for job in jobs]
    print_document(summary_document(jobs, groups, brief=True), folder)


def _to_json(result: Result) -> str:
    """Indented, but with each list of numbers on one line. No JSON string holds a raw line break."""
    text = json.dumps(result, indent=2, allow_nan=False)
    return re.sub(r"\[\n([-+.,\deE\s]+)\]", lambda match: f"[{' '.join(match[1].split())}]", text) + "\n"
