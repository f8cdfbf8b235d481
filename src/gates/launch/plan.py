"""What one command line asks for."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from gates.launch.stamp import stamped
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
    """What follows `gates` to repeat it alone."""

    def failed(self, error: Error) -> Result:
        return stamped(error_result(error, self.settings.mode, _as_stored(asdict(self.settings))))

    def owns(self, result: Result) -> bool:
        """The workers of a sweep that was killed may live on, and write into a later sweep's folders."""
        ignored = {"resume": None}
        return _as_stored(result["config"] | ignored) == _as_stored(asdict(self.settings) | ignored)


def _as_stored(config: dict[str, Any]) -> dict[str, Any]:
    """Strict JSON has text for keys, and no NaN, which a bad setting may be."""
    return json.loads(json.dumps(config), parse_constant=str)


class Launch(Protocol):
    def __call__(self, job: Callable[[Task], object], workers: int = 1) -> None:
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
