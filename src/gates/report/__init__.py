"""Results -> terminal, JSON, CSV, JUnit, Markdown and HTML. Nothing here imports torch."""

from gates.report.output import (
    RUN_FILES,
    SUMMARY_FILES,
    print_run,
    print_summary,
    print_trace,
    write_run,
    write_summary,
)

__all__ = [
    "RUN_FILES",
    "SUMMARY_FILES",
    "print_run",
    "print_summary",
    "print_trace",
    "write_run",
    "write_summary",
]
