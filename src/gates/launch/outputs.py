"""Checks, before any job starts, that nothing that a plan writes would replace a file that must stay."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gates import report
from gates.common.errors import InputError
from gates.launch.plan import Plan, Task
from gates.report.ownership import JOB_LOG, MANIFEST, RESUME_RESULT, RESUME_SEAL, require_free

_WRITTEN = (".server.record", "gate.save_baseline_tokens", "export.path")
_NO_FILES = ("labels", "name", "texts")


def require_safe_outputs(plan: Plan) -> None:
    """Call it once the earlier reports are gone."""
    own = {plan.folder: [*report.SUMMARY_FILES, MANIFEST]} if plan.is_sweep else {}
    for task in plan.tasks:
        names = [*report.files_of(task.settings.mode), RESUME_SEAL, RESUME_RESULT]
        own[task.folder] = names + [JOB_LOG] * plan.is_sweep
    for folder, names in own.items():
        require_free(folder, names)

    named = [(task, key, text) for task in plan.tasks for key, text in _texts(asdict(task.settings))]
    users: dict[object, tuple[str, object]] = {
        _identity(folder / name): (f"the report {name}", None) for folder in own for name in own[folder]
    }
    for key, text in dict.fromkeys((key, text) for _, key, text in named if not key.endswith(_WRITTEN)):
        if not isinstance(identity := _identity(text), str):  # it names a file that is there
            users[identity] = key, None
    for task, key, text in named:
        if key.endswith(_WRITTEN):
            writer = key, _content(task, key)
            if (other := users.setdefault(_identity(text), writer)) != writer:
                whose = "another job of the sweep" if other[0] == key else other[0]
                raise InputError(f"{key}={text} is also the file of {whose}. Give each a file of its own.")


def _texts(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each setting that may name a file, with its key. A new one needs no entry here to be protected."""
    for name, value in section.items():
        if name in _NO_FILES:
            continue
        if isinstance(value, dict):
            yield from _texts(value, f"{prefix}{name}.")
        elif isinstance(value, str) and value:
            yield f"{prefix}{name}", value


def _identity(name: str | Path) -> object:
    """A file's inode, or its full path if it is not there yet. Every spelling and link gives the same."""
    try:
        path = Path(name).expanduser().resolve()
        return (path.stat().st_dev, path.stat().st_ino) if path.exists() else str(path)
    except (OSError, RuntimeError, ValueError):  # such as text that is too long for a path
        return str(name)


def _content(task: Task, key: str) -> object:
    """What the written file depends on. Jobs that differ only in their candidate write the same baseline."""
    if key == "export.path":  # an export never replaces a folder
        return None
    settings = task.settings
    side = settings.baseline if key.startswith("gate.") else getattr(settings, key.partition(".")[0])
    return settings.model, side, settings.prompts, settings.generation, settings.device
