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


def recall_or_run(task: Task) -> Result:
    # torch takes seconds to import, and a bad value need not wait for it.
    from gates.engines.devices import resolve_device
    from gates.launch import modes
    from gates.sides import provenance

    settings, path = task.settings, task.folder / FILE
    devices = [side.device or settings.device for side in (settings.baseline, settings.policy)]
    machines = [provenance.machine(resolve_device(device)) for device in devices]
    surroundings = digest([asdict(settings) | {"resume": None}, machines, provenance.versions()])
    asked = settings.resume and path.exists()
    if asked and (kept := read_sealed(path, digest([surroundings, modes.fingerprints(settings)]))):
        kept["notes"].append("Resumed: this result, timings included, is that of an earlier run.")
        return kept
    forget(task.folder)
    result = modes.run(settings, task.folder, task.arguments)
    if settings.gate.save_baseline_tokens is None:  # else the job is run for the file that it writes
        write_sealed(path, digest([surroundings, result["fingerprints"]]), result)
    return result
