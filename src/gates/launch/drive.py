"""A single run or a sweep, from the plan to the exit code."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import psutil

from gates import report
from gates.launch import folders, resume, slurm
from gates.launch.child import execute_in_child
from gates.launch.execute import execute, free_gpus
from gates.launch.faults import describe, fault
from gates.launch.gpus import GpuPool, visible_gpus
from gates.launch.outcome import conclude_many, conclude_run, say
from gates.launch.plan import Plan, Task
from gates.launch.signals import raise_if_stopped
from gates.results import Error, Result


class Launch(Protocol):
    def __call__(self, plan: Plan, job: Callable[[Task], object], workers: int = 1) -> None: ...


def drive(plan: Plan, launch: Launch) -> int:
    with folders.claimed(plan.folder):
        folders.clear(plan.folder)
        for task in plan.tasks:
            folders.clear(task.folder)
            if not task.settings.resume:
                resume.forget(task.folder)
        return _sweep(plan, launch) if plan.is_sweep else _single(plan, launch)


def _single(plan: Plan, launch: Launch) -> int:
    results: list[Result] = []
    try:
        launch(plan, lambda task: results.append(execute(task)))
    except (Exception, KeyboardInterrupt) as exception:
        folders.clear(plan.folder)
        results = [folders.record(plan.tasks[0].failed(describe(exception)), plan.folder)]
    return conclude_run(results[0], plan.folder)


def _sweep(plan: Plan, launch: Launch) -> int:
    folders.write_manifest(plan.folder, [(task.name, task.folder) for task in plan.tasks])
    say(f"Running {len(plan.tasks)} job{'s' * (len(plan.tasks) > 1)} in {plan.folder}")
    cause = fault("The job ended without a result. It was killed, or could not write to its folder.")
    bystanders = set(psutil.Process().children(recursive=True))
    try:
        _launch_all(plan, launch)
    except (Exception, KeyboardInterrupt) as exception:
        cause = describe(exception)
        _end(set(psutil.Process().children(recursive=True)) - bystanders)
    jobs = [report.Job(task.name, task.folder, _collect(task, cause)) for task in plan.tasks]
    return conclude_many(jobs, plan.folder)


def _launch_all(plan: Plan, launch: Launch) -> None:
    if plan.launcher == "basic":
        launch(plan, _InTurn())
    elif plan.launcher == "slurm":
        slurm.require_slurm()
        slurm.launch_and_wait(partial(launch, plan, _apart), plan.folder / ".submitit")
    elif plan.launcher == "other":
        launch(plan, _apart)
    else:
        gpus = visible_gpus()
        with tempfile.TemporaryDirectory(prefix="gates-gpus-") as locks:
            job = partial(_apart, pool=GpuPool(gpus, Path(locks)))
            launch(plan, job, plan.workers or max(len(gpus), 1))


@dataclass
class _InTurn:
    """Runs jobs in this process, until one breaks its CUDA context: that lasts as long as the process."""

    usable: bool = True

    def __call__(self, task: Task) -> None:
        raise_if_stopped()
        self.usable = self.usable and free_gpus()
        _announce(task, execute(task) if self.usable else execute_in_child(task))
        self.usable = self.usable and free_gpus()


def _apart(task: Task, pool: GpuPool | None = None) -> None:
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
    cause = f": {result['summary']}" if result["verdict"] == "error" else ""
    words = {"promote": "aligned", "reject": "diverged"} if result["mode"] == "trace" else {}
    say(f"{task.name} -> {words.get(result['verdict'], result['verdict'])}{cause}")


def _end(processes: set[psutil.Process]) -> None:
    """A job that outlived its sweep would write a result that contradicts the summary."""
    for process in processes:
        try:
            process.kill()
        except psutil.NoSuchProcess:
            continue


def _collect(task: Task, cause: Error) -> Result:
    try:
        return folders.read_result(task.folder)
    except folders.UnusableResult:
        folders.clear(task.folder)
        return folders.record(task.failed(cause), task.folder)
