"""The one place that picks the mode. A mode is imported only when it runs."""

from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name

import torch

from gates.results.result import Result
from gates.settings.run import Settings
from gates.sides import account
from gates.sides.job import open_job

MODES = {
    "gate": "gates.modes.gate.mode:run_gate",
    "trace": "gates.modes.trace.mode:run_trace",
    "rank": "gates.modes.rank.mode:run_rank",
    "search": "gates.modes.search.mode:run_search",
}


@torch.no_grad()
def run(settings: Settings, folder: Path, arguments: Sequence[str] = ()) -> Result:
    """Raises `InputError` for bad input, and lets faults through."""
    job = open_job(settings, folder, arguments)
    mode = resolve_name(MODES[settings.mode])
    if settings.export.path is None:
        return mode(job)
    from gates.export.run import run_and_export

    return run_and_export(job, mode)


def fingerprints(settings: Settings) -> dict[str, str]:
    """What `run` would record under `fingerprints`, without loading any weights."""
    return account.fingerprints(open_job(settings, Path()))
