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
        task.settings.validate()
        require_formats(task.settings)
        result = resume.recall_or_run(task)
    except (Exception, SystemExit) as exception:
        # Only text leaves this block: a traceback would keep the model alive.
        result = task.failed(describe(exception))
    if result["verdict"] == "error":
        raise_if_stopped()
    return folders.record(result, task.folder)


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
