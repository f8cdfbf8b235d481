"""The one place that picks the mode. A mode is imported only when it runs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from gates.results.result import Result
from gates.settings.run import Settings
from gates.sides.job import open_job
from gates.sides.result import fingerprints as job_fingerprints

MODES = {
    "gate": "gates.modes.gate.mode:run_gate",
    "selfcheck": "gates.modes.selfcheck:run_selfcheck",
    "trace": "gates.modes.trace.mode:run_trace",
    "rank": "gates.modes.rank.mode:run_rank",
    "search": "gates.modes.search.mode:run_search",
}


@contextmanager
def _plain_torch() -> Iterator[None]:
    """Switch off the caller's torch modes, which would change the arithmetic, and restore them afterwards."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        modes: list[Any] = [torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[])]
        modes += [
            torch.autocast(kind, enabled=False) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)
        ]
        if torch.get_default_device().type != "cpu":  # this mode slows every op down
            modes.append(torch.device("cpu"))
        for mode in modes:
            stack.enter_context(mode)
        yield


@_plain_torch()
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
    return job_fingerprints(open_job(settings, Path()))
