"""`resume=true`: takes a job's earlier result back, if nothing that it rests on has changed.

A seal beside result.json holds a hash of the result and of what it rests on. It holds no text.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from gates.common.files import read_sealed, write_sealed
from gates.common.hashing import digest
from gates.launch.gpus import local_devices
from gates.launch.plan import Task
from gates.report.ownership import RESULT, RESUME_RESULT, RESUME_SEAL, is_ours, remove_ours
from gates.results.result import Result
from gates.settings.run import Settings

NOTE = "Resumed: this result, timings included, is that of an earlier run."


def set_aside(folder: Path) -> None:
    """Before the folder is cleared, keep its result under a name that no CI job reads."""
    if is_ours(folder / RESUME_SEAL) and is_ours(folder / RESULT) and not (folder / RESUME_RESULT).exists():
        (folder / RESULT).rename(folder / RESUME_RESULT)


def forget(folder: Path) -> None:
    remove_ours(folder, [RESUME_SEAL, RESUME_RESULT])


def recall_or_run(task: Task, run: Callable[[Task], Result]) -> Result:
    """The result that was set aside, if it still holds. Otherwise that of `run`."""
    from gates.engines.devices import resolve_device
    from gates.launch import modes
    from gates.sides import provenance

    settings, seal = task.settings, task.folder / RESUME_SEAL
    machines = [provenance.machine(resolve_device(device)) for device in local_devices(settings)]
    surroundings = [asdict(settings) | {"resume": None}, machines, provenance.versions()]
    result = None
    with suppress(OSError, ValueError):
        result = json.loads((task.folder / RESUME_RESULT).read_bytes())
    if result and read_sealed(seal, digest([surroundings, modes.fingerprints(settings)])) != digest(result):
        result = None
    forget(task.folder)
    if result is None:
        result = run(task)
    elif NOTE not in result["notes"]:
        result["notes"].append(NOTE)
    if _can_resume(settings):
        as_written = json.loads(json.dumps(result))
        write_sealed(seal, digest([surroundings, result["fingerprints"]]), digest(as_written))
    return result


def _can_resume(settings: Settings) -> bool:
    """False with a live server or the user's scorer, which may have changed, and for a job that writes."""
    live = any(side.server.url is not None for side in settings.all_sides)
    live |= not (settings.gate.tasks.scorer or "auto").isidentifier()
    return not live and settings.gate.save_baseline_tokens is None and settings.export.path is None
