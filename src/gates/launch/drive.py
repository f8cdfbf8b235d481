"""A single run or a sweep, from the plan to the results."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from gates import report
from gates.common.errors import InputError
from gates.common.progress import say
from gates.common.text import counted
from gates.launch import folders, resume, slurm
from gates.launch.child import execute_in_child
from gates.launch.execute import execute
from gates.launch.faults import describe, fault
from gates.launch.gpus import GpuPool, free_gpus, visible_gpus
from gates.launch.outputs import require_safe_outputs
from gates.launch.plan import Plan, Task
from gates.launch.signals import Stopped, raise_if_stopped
from gates.launch.sweep_depth import share_depth
from gates.report.outcome import verdict_word
from gates.report.ownership import RESULT, remove_ours
from gates.results.public import public
from gates.results.result import Error, NamedResult, Result
from gates.sides.sweep_memory import shared_between_jobs


def drive(plan: Plan) -> list[NamedResult]:
    with folders.claimed(plan.folder):
        for task in plan.tasks:
            if task.settings.resume:
                resume.set_aside(task.folder)
            else:
                resume.forget(task.folder)
        for folder in (plan.folder, *plan.passed_over):
            folders.clear(folder)
        for task in plan.tasks:
            folders.clear(task.folder)
            remove_ours(task.folder, report.files_of(task.settings.mode))
        try:
            require_safe_outputs(plan)
        except InputError as error:
            folders.record_failed_start(error, plan.folder)
            raise
        return _sweep(plan) if plan.is_sweep else _single(plan)


def _single(plan: Plan) -> list[NamedResult]:
    results: list[Result] = []
    try:
        plan.launch(lambda task: results.append(execute(task)))
    except (Exception, Stopped) as exception:  # Ctrl-C in `gates.run` belongs to the caller
        folders.clear(plan.folder)
        results = [folders.record(plan.tasks[0].failed(describe(exception)), plan.folder)]
    return [NamedResult(plan.tasks[0].name, plan.folder, results[0])]


def _sweep(plan: Plan) -> list[NamedResult]:
    planned = [(task.name, task.folder) for task in plan.tasks]
    folders.write_manifest(plan.folder, planned)
    say(f"Running {counted(len(plan.tasks), 'job')} in {plan.folder}")
    cause = fault("The job ended without a result. It was killed, or could not write to its folder.")
    bystanders = set(psutil.Process().children(recursive=True))
    try:
        share_depth(plan)
        _launch_all(plan)
    except (Exception, KeyboardInterrupt) as exception:
        cause = describe(exception)
        _end(set(psutil.Process().children(recursive=True)) - bystanders)
    jobs = [NamedResult(task.name, task.folder, _collect(task, cause)) for task in plan.tasks]
    folders.write_manifest(plan.folder, planned, [job.result for job in jobs])
    report.write_summary(jobs, plan.folder)
    return jobs


def _launch_all(plan: Plan) -> None:
    if plan.launcher == "basic":
        with shared_between_jobs():
            plan.launch(_InTurn())
    elif plan.launcher == "slurm":
        slurm.require_slurm()
        slurm.launch_and_wait(partial(plan.launch, _in_own_process), plan.folder / ".submitit")
    elif plan.launcher == "other":
        plan.launch(_in_own_process)
    else:
        gpus = visible_gpus()
        with tempfile.TemporaryDirectory(prefix="gates-gpus-") as locks:
            job = partial(_in_own_process, pool=GpuPool(gpus, Path(locks)))
            plan.launch(job, plan.workers or max(len(gpus), 1))


@dataclass
class _InTurn:
    """Runs jobs in this process, until one breaks its CUDA context: that lasts as long as the process."""

    usable: bool = True

    def __call__(self, task: Task) -> None:
        raise_if_stopped()
        _announce(task, execute(task) if self.usable else execute_in_child(task))
        self.usable = self.usable and free_gpus()


def _in_own_process(task: Task, pool: GpuPool | None = None) -> None:
    try:
        if pool is None:
            result = execute_in_child(task)
        else:
            with pool.lease(task.settings) as gpus:
                result = execute_in_child(task, gpus)
    except Exception as exception:
        result = folders.record(task.failed(describe(exception)), task.folder)
    _announce(task, result)


def _announce(task: Task, result: Result) -> None:
    cause = f": {public(result)['summary']}" if result["verdict"] == "error" else ""
    say(f"{task.name} -> {verdict_word(result)}{cause}")


def _end(processes: set[psutil.Process]) -> None:
    """Kill the workers. A job that outlived its sweep would write a result that contradicts the summary."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _collect(task: Task, cause: Error) -> Result:
    try:
        result = folders.read_result(task.folder)
        if task.owns(result):
            return result
        cause = fault("Another run wrote its result here. End what is left of it, and run the sweep again.")
    except folders.UnusableResult as problem:
        if (task.folder / RESULT).exists():
            cause = fault(f"{problem} Run this job again.")
    folders.clear(task.folder)
    return folders.record(task.failed(cause), task.folder)
