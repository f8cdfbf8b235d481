"""A run's folder. Once it is claimed and cleared, a result.json in it can only be this run's."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gates import report
from gates.common.errors import InputError
from gates.common.files import private_files, write_atomically
from gates.launch.faults import describe
from gates.launch.plan import stamped
from gates.report.ownership import MANIFEST, PUBLIC_RESULT, RESULT, foreign, remove_ours
from gates.results import result as results
from gates.results.choice import best_jobs
from gates.results.result import Result, error_result

MANIFEST_VERSION = 1


class UnusableResult(Exception):
    """A result or a sweep's list of jobs is missing or damaged."""


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / ".gates.lock", blocking=False))
        except Timeout:
            raise InputError(f"Another run is writing to {folder}. Wait for it, or choose another.") from None
        except OSError as error:
            raise InputError(
                f"Cannot write to {folder}: {error.strerror}. "
                "Choose another folder with hydra.run.dir (hydra.sweep.dir in a sweep)."
            ) from error
        yield


def with_jobs(folder: Path) -> list[Path]:
    """The folders of the jobs that an earlier sweep ran inside `folder`, and then `folder` itself."""
    jobs: dict[str, Path] = {}
    with suppress(UnusableResult):
        jobs = read_manifest(folder) or {}
    return [*(job for job in jobs.values() if job.resolve().is_relative_to(folder.resolve())), folder]


def clear(folder: Path) -> None:
    """Remove the reports of an earlier run or sweep, and nothing else."""
    for each in with_jobs(folder):
        _remove_reports(each)


def _remove_reports(folder: Path) -> None:
    if folder.is_dir():
        remove_ours(folder, (*report.RUN_FILES, *report.SUMMARY_FILES, MANIFEST))
        for path in private_files(folder):
            path.unlink()


def record_failed_start(exception: BaseException, folder: Path) -> None:
    """Put the error in place of the folder's earlier result, which a CI job would take for this run's."""
    clear(folder)
    record(stamped(error_result(describe(exception))), folder)


def record(result: Result, folder: Path) -> Result:
    """Write all of a result's files. If that fails, the run is an error, and this returns the error."""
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
            if not foreign(folder, [RESULT]):
                write_atomically(folder / RESULT, json.dumps(result))
    return result


def read_result(folder: Path) -> Result:
    """The folder's result, or its public copy where only that was kept. `folder` may also be the file."""
    found = (path for path in (folder / RESULT, folder / PUBLIC_RESULT, folder) if path.is_file())
    with _reading(path := next(found, folder / RESULT)):
        return results.read_result(path)


def write_manifest(folder: Path, jobs: list[tuple[str, Path]], results: Sequence[Result] = ()) -> None:
    """List a sweep's jobs, first before they start, so that a merge can tell which never finished."""
    entries = [
        {"name": name, "folder": str(job.relative_to(folder) if job.is_relative_to(folder) else job)}
        for name, job in jobs
    ]
    manifest = {"schema_version": MANIFEST_VERSION, "jobs": entries, "best": best_jobs(results)}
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
