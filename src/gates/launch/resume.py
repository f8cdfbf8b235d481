"""Keeps a finished job's result, with a key of everything that it rests on."""

from dataclasses import asdict
from pathlib import Path

from gates.common.files import read_sealed, write_sealed
from gates.common.hashing import digest
from gates.launch.plan import Task
from gates.results.result import Result

FILE = ".resume.json"


def forget(folder: Path) -> None:
    if folder.is_dir():
        (folder / FILE).unlink(missing_ok=True)


def keep(task: Task, key: str, result: Result) -> None:
    if task.settings.gate.save_baseline_tokens is None:  # else it is run for the file that it writes
        write_sealed(task.folder / FILE, key, result)


def recall(task: Task, key: str) -> Result | None:
    """None where nothing is kept, or it is damaged or rests on something else."""
    return read_sealed(task.folder / FILE, key)


def surroundings(task: Task) -> str:
    """A hash of the config, the devices and the libraries."""
    from gates.engines.devices import resolve_device
    from gates.sides import provenance

    settings = task.settings
    devices = [
        resolve_device(side.device or settings.device) for side in (settings.baseline, settings.policy)
    ]
    return digest(
        [
            asdict(settings) | {"resume": None},
            [provenance.machine(device) for device in devices],
            provenance.versions(),
        ]
    )


def key(surroundings: str, fingerprints: dict[str, str]) -> str:
    return digest([surroundings, fingerprints])
