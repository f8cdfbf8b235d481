"""Watches a sweep's Slurm jobs in the queue.

Left alone, submitit gives up at the first job that Slurm killed while the others still run, waits for
ever for such a job on a cluster without accounting, and leaves all of them running on Ctrl-C.
"""

import getpass
import shutil
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from gates.common.errors import InputError

POLL_SECONDS = 2
GRACE_SECONDS = 5
"""For the last results to show on a shared file system, once the queue is empty."""


def require_slurm() -> None:
    if not all(map(shutil.which, ("sbatch", "squeue"))):
        raise InputError(
            "sbatch or squeue is missing. Start the sweep on the cluster, or use hydra/launcher=gpus."
        )


def launch_and_wait(launch: Callable[[], object], submitit_folder: Path) -> None:
    """Call `launch`, and return once it has, or once no job that it submitted is in the queue."""
    earlier = _submitted(submitit_folder)
    failures: list[Exception] = []

    def launch_and_note() -> None:
        try:
            launch()
        except Exception as failure:
            failures.append(failure)

    launcher = threading.Thread(target=launch_and_note, daemon=True)
    launcher.start()
    try:
        while True:
            launcher.join(POLL_SECONDS)
            if not launcher.is_alive():
                if not failures:
                    return
                if _submitted(submitit_folder) == earlier:
                    raise InputError(f"Slurm did not take the jobs. Check hydra.launcher: {failures[0]}")
                time.sleep(POLL_SECONDS)
            if (jobs := _submitted(submitit_folder) - earlier) and not _queued(jobs):
                launcher.join(GRACE_SECONDS)
                return
    except KeyboardInterrupt:
        if jobs := _submitted(submitit_folder) - earlier:
            subprocess.run(["scancel", *jobs], capture_output=True, check=False)
        raise


def _submitted(folder: Path) -> set[str]:
    """The ids of the submitted jobs, from the names of submitit's files, such as `12` or `12_0`."""
    ids = {entry.name.partition("_")[0] for entry in folder.glob("*")}
    return set(filter(str.isdecimal, ids))


def _queued(jobs: set[str]) -> bool:
    """Whether any of the jobs is in the queue. True if Slurm does not answer."""
    command = ["squeue", "--all", "--noheader", "--format=%F", f"--user={getpass.getuser()}"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return answer.returncode != 0 or bool(jobs & set(answer.stdout.split()))
