"""Runs one job in this process."""

from gates.formats.registry import require_formats
from gates.launch import folders, resume
from gates.launch.faults import describe
from gates.launch.gpus import wake_driver
from gates.launch.plan import Task, stamped
from gates.launch.signals import raise_if_stopped
from gates.results.result import Result


def execute(task: Task) -> Result:
    """Run the job and write its files. Only a signal gets out of here as an exception."""
    try:
        task.settings.validate()
        require_formats(task.settings)
        wake_driver(task.settings)
        result = resume.recall_or_run(task, _run) if task.reports else _run(task)
    except (Exception, SystemExit) as exception:
        # Only text leaves this block: a traceback would keep the model alive.
        result = task.failed(describe(exception))
    if result["verdict"] == "error":
        raise_if_stopped()
    return folders.record(result, task.folder) if task.reports else result


def _run(task: Task) -> Result:
    from gates.launch import modes  # torch takes seconds to import, and a bad value need not wait for it

    return stamped(modes.run(task.settings, task.folder, task.arguments))
