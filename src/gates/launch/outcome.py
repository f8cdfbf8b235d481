"""Results -> the terminal and the exit code."""

import sys
from contextlib import suppress
from pathlib import Path

from gates import report
from gates.report.outcome import job_exit_code
from gates.results.result import Error, NamedResult, Result

# After `| head`, rich exits with 1, which would read as a rejection.
_CLOSED_PIPE = (BrokenPipeError, SystemExit)


def say(message: str) -> None:
    """To stderr. A message may quote a file, whose control characters must not reach the terminal."""
    text = "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in message)
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def conclude_error(error: Error) -> int:
    """For an error that belongs to no job."""
    say(error.get("traceback", "") + f"Error: {error['message']}")
    return 2 if error["kind"] == "input" else 3


def conclude_run(result: Result, folder: Path) -> int:
    with suppress(*_CLOSED_PIPE):
        report.print_run(result, folder)
    return job_exit_code(result)


def conclude_many(jobs: list[NamedResult], folder: Path) -> int:
    report.write_summary(jobs, folder)
    with suppress(*_CLOSED_PIPE):
        report.print_summary(jobs, folder)
    return max(job_exit_code(job.result) for job in jobs)
