"""One job in this process."""

import gc
import sys

from gates.formats.registry import require_formats
from gates.launch import folders, resume
from gates.launch.faults import describe
from gates.launch.plan import Task
from gates.launch.signals import raise_if_stopped
from gates.results.result import Result


def execute(task: Task) -> Result:
    """Run the job and write its files. Only a signal gets out of here as an exception."""
    try:
        result = _run(task)
    except (Exception, SystemExit) as exception:
        # Only text leaves this block: a traceback would keep the model alive.
        result = task.failed(describe(exception))
    if result["verdict"] == "error":
        raise_if_stopped()
    return folders.record(result, task.folder)


def _run(task: Task) -> Result:
    task.settings.validate()
    require_formats(task.settings)
    from gates.launch import modes  # torch takes seconds to import, and a bad value need not wait for it

    surroundings = resume.surroundings(task)
    if task.settings.resume and (task.folder / resume.FILE).exists():
        kept = resume.recall(task, resume.key(surroundings, modes.fingerprints(task.settings)))
        if kept is not None:
            kept["notes"].append("Resumed: this result, timings included, is that of an earlier run.")
            return kept
    resume.forget(task.folder)
    result = modes.run(task.settings, task.folder, task.arguments)
    resume.keep(task, resume.key(surroundings, result["fingerprints"]), result)
    return result


def free_gpus() -> bool:
    """Give back what a job held, and start the peaks anew. False if the job left CUDA unusable."""
    gc.collect()
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return True
    try:
        # Asking an unused device for more than its statistics would start a context on it.
        for device in range(torch.cuda.device_count()):
            if torch.cuda.max_memory_reserved(device):
                torch.cuda.synchronize(device)
                torch._C._cuda_clearCublasWorkspaces()  # one for each stream that a graph was captured on
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats(device)
    except RuntimeError:
        return False
    return True
