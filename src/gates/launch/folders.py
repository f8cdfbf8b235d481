"""A run's folder. Once it is claimed and cleared, a result.json in it can only be this run's."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gates import report
from gates.common.errors import InputError
from gates.common.files import write_atomically
from gates.launch.faults import describe
from gates.results import result as results
from gates.results.result import Result, error_result

RESULT = "result.json"
JOB_LOG = "job.log"
MANIFEST = "sweep.json"
MANIFEST_VERSION = 1


class UnusableResult(Exception):
    """The message says what is wrong with the file."""


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / ".lock", blocking=False))
        except Timeout:
            raise InputError(f"Another run is writing to {folder}. Wait for it, or choose another.") from None
        except OSError as error:
            raise InputError(
                f"Cannot write to {folder}: {error.strerror}. "
                "Choose another folder with hydra.run.dir (hydra.sweep.dir in a sweep)."
            ) from error
        yield


def clear(folder: Path) -> None:
    """Remove the reports of an earlier run or sweep, and nothing else."""
    with suppress(UnusableResult):
        for job in (read_manifest(folder) or {}).values():
            if job.resolve().is_relative_to(folder.resolve()):
                _remove_reports(job)
    _remove_reports(folder)


def _remove_reports(folder: Path) -> None:
    if folder.is_dir():
        for name in (RESULT, *report.RUN_FILES, *report.SUMMARY_FILES, MANIFEST):
            (folder / name).unlink(missing_ok=True)


def record(result: Result, folder: Path) -> Result:
    """Write all of a result's files. If that fails, the run is a fault, and this returns the fault."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        report.write_run(result, folder)
        return result
    except Exception as exception:
        if result["verdict"] != "error":
            result = error_result(describe(exception), result["mode"], result["config"])
    _remove_reports(folder)
    try:
        report.write_run(result, folder)
    except Exception:
        _remove_reports(folder)
        with suppress(Exception):
            write_atomically(folder / RESULT, json.dumps(result))
    return result


def read_result(folder: Path) -> Result:
    with _reading(folder / RESULT):
        return results.read_result(folder / RESULT)


def write_manifest(folder: Path, jobs: list[tuple[str, Path]]) -> None:
    """List a sweep's jobs before they start, so that a merge can tell which never finished."""
    entries = [
        {"name": name, "folder": str(job.relative_to(folder) if job.is_relative_to(folder) else job)}
        for name, job in jobs
    ]
    manifest = {"schema_version": MANIFEST_VERSION, "jobs": entries}
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1))


def read_manifest(folder: Path) -> dict[str, Path] | None:
    """The jobs' folders by number and name. None where the folder holds no sweep."""
    if not (folder / MANIFEST).exists():
        return None
    with _reading(folder / MANIFEST):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["schema_version"] != MANIFEST_VERSION or not manifest["jobs"]:
            raise ValueError(f"it is not a list of jobs with schema_version {MANIFEST_VERSION}")
        return {f"{job['folder']} {job['name']}": folder / job["folder"] for job in manifest["jobs"]}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnusableResult(f"{path} cannot be read: {error.strerror}.") from None
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise UnusableResult(f"{path} is damaged: {error}.") from None
