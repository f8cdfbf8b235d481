"""Keeps a finished job's result, with a key of everything that it rests on."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from gates.common.files import read_sealed, write_sealed
from gates.common.hashing import digest
from gates.launch.gpus import local_devices
from gates.launch.plan import Task
from gates.results.result import Result
from gates.settings.run import Settings

FILE = ".resume.json"


def forget(folder: Path) -> None:
    if folder.is_dir():
        (folder / FILE).unlink(missing_ok=True)


def recall_or_run(task: Task, run: Callable[[Task], Result]) -> Result:
    """The job's earlier result, if it may resume and nothing has changed. Otherwise that of `run`."""
    from gates.engines.devices import resolve_device
    from gates.launch import modes
    from gates.sides import provenance

    settings, path = task.settings, task.folder / FILE
    machines = [provenance.machine(resolve_device(device)) for device in local_devices(settings)]
    surroundings = digest([asdict(settings) | {"resume": None}, machines, provenance.versions()])
    asked = settings.resume and path.exists()
    if asked and (kept := read_sealed(path, digest([surroundings, modes.fingerprints(settings)]))):
        kept["notes"].append("Resumed: this result, timings included, is that of an earlier run.")
        return kept
    forget(task.folder)
    result = run(task)
    if _can_be_kept(settings):
        write_sealed(path, digest([surroundings, result["fingerprints"]]), result)
    return result


def _can_be_kept(settings: Settings) -> bool:
    """A server may change at any time, and a job that writes a file is run for that file."""
    live = any(side.server.url is not None for side in (settings.baseline, settings.policy))
    return not live and settings.gate.save_baseline_tokens is None and settings.export.path is None
