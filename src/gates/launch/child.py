"""One job in a process of its own, so that its death costs no other job."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from gates.common.process import run_process
from gates.launch import folders
from gates.launch.execute import execute
from gates.launch.faults import MEMORY_REMEDY, fault
from gates.launch.plan import Task
from gates.report.ownership import JOB_LOG, JOB_LOG_START
from gates.results.public import public
from gates.results.result import Result


def execute_in_child(task: Task, visible_gpus: str | None = None) -> Result:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if visible_gpus is not None:
        environment["CUDA_VISIBLE_DEVICES"] = visible_gpus
    # The folder is on the command line only so that `ps` shows which job a process is.
    command = [sys.executable, "-m", "gates.launch.child", str(task.folder)]
    log_path = task.folder / JOB_LOG
    log_path.write_text(JOB_LOG_START)
    with (
        log_path.open("ab") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, bufsize=0
        ) as child,
    ):
        assert child.stdin is not None
        try:
            with suppress(BrokenPipeError):
                child.stdin.write(pickle.dumps(task))
            code = child.wait()
        finally:
            child.kill()
    try:
        return folders.read_result(task.folder)
    except folders.UnusableResult:
        message = f"The job died without a result: {_death(code)} Its output is in {log_path}."
        return folders.record(task.failed(fault(message)), task.folder)


def _death(code: int) -> str:
    if code == -signal.SIGKILL:
        return (
            f"it was killed by SIGKILL, which is also what a machine does when out of memory. {MEMORY_REMEDY}"
        )
    if code < 0:
        return f"it was killed by signal {-code} ({signal.strsignal(-code)})."
    return f"it exited with status {code}."


def _end_with_parent() -> None:
    """Exit when stdin closes, which the parent holds open for as long as it lives."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(3)


def main() -> int:
    task = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    result = public(execute(task))
    print(result.get("error", {}).get("traceback") or result["summary"])
    return 0


if __name__ == "__main__":
    run_process(main)
