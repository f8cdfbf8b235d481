"""Keeps a finished job's result, with a key of everything that it rests on."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

from gates.common.files import write_atomically
from gates.launch.plan import Task
from gates.results.result import Result

FILE = ".resume.json"
VERSION = 1


def forget(folder: Path) -> None:
    if folder.is_dir():
        (folder / FILE).unlink(missing_ok=True)


def keep(task: Task, key: str, result: Result) -> None:
    if task.settings.gate.save_baseline_tokens is not None:
        return  # such a job is run for the file that it writes
    result = json.loads(json.dumps(result))  # as it will be read: integer keys sort differently as text
    entry = {"schema_version": VERSION, "key": key, "checksum": _hash(result), "result": result}
    write_atomically(task.folder / FILE, json.dumps(entry))


def recall(task: Task, key: str) -> Result | None:
    """None where nothing is kept, or it is damaged or rests on something else."""
    try:
        entry = json.loads((task.folder / FILE).read_bytes())
        if (entry["schema_version"], entry["key"], entry["checksum"]) == (
            VERSION,
            key,
            _hash(entry["result"]),
        ):
            return entry["result"]
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def surroundings(task: Task) -> str:
    """A hash of the config, the devices and the libraries."""
    from gates.engines.devices import resolve_device
    from gates.sides import provenance

    settings = task.settings
    devices = [
        resolve_device(side.device or settings.device) for side in (settings.baseline, settings.policy)
    ]
    return _hash(
        [
            asdict(settings) | {"resume": None},
            [provenance.machine(device) for device in devices],
            provenance.versions(),
        ]
    )


def key(surroundings: str, fingerprints: dict[str, str]) -> str:
    return _hash([surroundings, fingerprints])


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
