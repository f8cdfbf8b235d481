"""`gates merge`: the folders of CI cells and sweeps -> one summary and one exit code."""

import os
from collections.abc import Sequence
from pathlib import Path

from gates import report
from gates.common.errors import InputError
from gates.launch import folders
from gates.launch.faults import fault
from gates.report.outcome import job_exit_code
from gates.report.ownership import MANIFEST, PUBLIC_RESULT, RESULT, is_ours
from gates.results.result import NamedResult, Result, error_result


def merge(cells: Sequence[Path], output: Path, count: int | None = None) -> int:
    cells = list({cell.resolve(): cell for cell in cells}.values())
    if output.resolve() in {cell.resolve() for cell in cells} or _holds_a_run(output):
        raise InputError(f"--output {output} is a cell, or holds a run. Give a folder of its own.")
    with folders.claimed(output):
        folders.clear(output)
        if count is not None and len(cells) > count:
            raise InputError(f"--count is {count}, but {len(cells)} folders were given. Correct one of them.")
        distinct = len({cell.name for cell in cells}) == len(cells)
        jobs = [
            job for cell in cells for job in _jobs(cell.name if distinct and cell.name else str(cell), cell)
        ]
        for number in range(len(cells), count or 0):
            message = f"Only {len(cells)} of {count} cells left a folder. See which CI job did not finish."
            jobs.append(
                NamedResult(f"missing cell {number + 1}", output.absolute(), error_result(fault(message)))
            )
        report.write_summary(jobs, output.absolute())
    report.print_summary(jobs, output.absolute())
    return max(job_exit_code(job.result) for job in jobs)


def clear_output(output: Path) -> None:
    """Remove an earlier merge's summary, for a merge that can't start."""
    if output.is_dir() and not _holds_a_run(output):
        with folders.claimed(output):
            folders.clear(output)


def _holds_a_run(folder: Path) -> bool:
    return any(is_ours(folder / name) for name in (RESULT, PUBLIC_RESULT, MANIFEST))


def _jobs(name: str, cell: Path) -> list[NamedResult]:
    cell = Path(os.path.abspath(cell))  # noqa: PTH100 (removes `..` without following links)
    try:
        sweep = folders.read_manifest(cell)
    except folders.UnusableResult as problem:
        return [NamedResult(name, cell, error_result(fault(str(problem))))]
    if sweep is None:
        return [NamedResult(name, cell, _gate_result(cell))]
    return [NamedResult(f"{name}/{job}", folder, _gate_result(folder)) for job, folder in sweep.items()]


def _gate_result(folder: Path) -> Result:
    try:
        result = folders.read_result(folder)
    except folders.UnusableResult as problem:
        return error_result(fault(f"{problem} Run this cell again."))
    if result["mode"] != "gate" and result["verdict"] != "error":
        message = (
            f"{folder} holds a {result['mode']}, which is no gate. Leave it out, or run it with mode=gate."
        )
        return error_result({"kind": "input", "message": message}, result["mode"])
    return result
