"""The jobs that one command line asks for."""

import json
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Protocol

from gates.results.result import Error, Result, error_result
from gates.settings.run import Settings

Launcher = Literal["basic", "joblib", "submitit_local", "slurm", "other"]


@dataclass(frozen=True)
class Task:
    """One job."""

    name: str
    """In a sweep, the overrides that set it apart from the others."""
    settings: Settings
    folder: Path
    arguments: list[str]
    """The command line that repeats this job alone."""
    reports: bool = True
    """Whether its result and reports are written to the folder."""

    def failed(self, error: Error) -> Result:
        return stamped(error_result(error, self.settings.mode, _as_stored(asdict(self.settings))))

    def owns(self, result: Result) -> bool:
        """Whether the result is this job's. Workers of a killed sweep may still write to its folder."""
        config, own = result["config"], _as_stored(asdict(self.settings))
        if (
            own["model"]["engine"] == "auto" and "model" in result
        ):  # the result has the engine that was chosen
            own["model"]["engine"] = result["model"]["engine"]
        return _as_stored(config) | {"resume": None} == own | {"resume": None}


def stamped(result: Result) -> Result:
    """Add the date, and the commit of the user's repository."""
    result["date"] = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    if shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        if commit := subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip():
            result["commit"] = commit
    return result


def _as_stored(config: dict[str, Any]) -> dict[str, Any]:
    """The config as result.json holds it: keys are text, and so is a NaN that a bad setting gave."""
    return json.loads(json.dumps(config), parse_constant=str)


class Launch(Protocol):
    def __call__(self, job: Callable[[Task], object], workers: int = 1) -> object:
        """Have Hydra call `job` on each task."""


@dataclass(frozen=True)
class Plan:
    folder: Path
    tasks: list[Task]
    launch: Launch
    launcher: Launcher | None = None
    """None for a single run."""
    workers: int | None = None
    """How many jobs joblib may run at once, where the user chose."""
    passed_over: Sequence[Path] = ()
    """Folders that the user named for single runs, and that this sweep may not write to."""

    @property
    def is_sweep(self) -> bool:
        return self.launcher is not None
