"""`gates.run`, and the function through which both it and the command line run their jobs."""

import json
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from gates.common.errors import InputError
from gates.common.process import restoring_environment
from gates.config.app import App, folder_despite_errors
from gates.config.arguments import only_informs, parse_arguments, readable_part
from gates.config.hydra_adapter import own_hydra_state
from gates.config.named_folder import RUN, SWEEP
from gates.config.overrides import key_of, literal_override
from gates.launch import folders, resume
from gates.launch.drive import drive
from gates.launch.faults import describe
from gates.launch.gpus import free_gpus
from gates.launch.plan import Plan
from gates.report import for_screen
from gates.results.result import NamedResult, Result

# Runs share the process's environment and its GPUs' memory counters.
_ONE_AT_A_TIME = threading.RLock()


def run(*overrides: str, output_dir: str | os.PathLike[str] | None = None) -> Result:
    """Run once with the overrides of the command line, and return what result.json holds.

    Bad input raises `InputError`. A fault, such as a server that died, gives the verdict `error`.
    The result and the reports are written to `output_dir`, and nowhere if it is None.
    """
    if not all(isinstance(override, str) for override in overrides):
        raise InputError('Give each override as a string of its own, as in gates.run("policy=lossless").')
    if {RUN, SWEEP} & set(map(key_of, overrides)):
        raise InputError(f"gates.run takes its folder from output_dir. Remove {RUN} and {SWEEP}.")
    with _ONE_AT_A_TIME, restoring_environment(), ExitStack() as stack:
        stack.callback(free_gpus)
        folder = stack.enter_context(tempfile.TemporaryDirectory()) if output_dir is None else output_dir
        arguments = [literal_override(RUN, os.fspath(folder)), *overrides]
        try:
            _, (job,) = run_jobs(arguments, partial(_in_this_process, reports=output_dir is not None))
        except InputError as error:
            raise InputError(describe(error)["message"]) from None
    if "error" in job.result and job.result["error"]["kind"] == "input":
        raise InputError(for_screen(job.result)["summary"])
    return json.loads(json.dumps(job.result))


def run_jobs(
    arguments: Sequence[str], adapt: Callable[[Plan], Plan] = lambda plan: plan
) -> tuple[Plan, list[NamedResult]]:
    """Compose a command line's jobs, and run them. Raises `InputError` if none can start."""
    with own_hydra_state():
        try:
            options = parse_arguments(arguments)
            if only_informs(options):
                raise InputError("Options such as --help and --cfg run nothing. Use the command line.")
            plan = adapt(
                App(options.config_dir, options.config_name).plan(options.overrides, options.multirun)
            )
        except (Exception, KeyboardInterrupt) as exception:
            _replace_stale_result(arguments, exception)
            raise
    return plan, drive(plan)


def _in_this_process(plan: Plan, reports: bool) -> Plan:
    """The plan without Hydra's launcher, which may change the caller's logging, folder and environment."""
    if plan.is_sweep:
        raise InputError("gates.run makes one run. For a sweep, call it in a loop.")
    task = replace(plan.tasks[0], reports=reports)
    return replace(plan, tasks=[task], launch=lambda job, workers=1: job(task))


def _replace_stale_result(arguments: Sequence[str], exception: BaseException) -> None:
    options = readable_part(arguments)
    if not only_informs(options) and (folder := folder_despite_errors(options)):
        with suppress(InputError), folders.claimed(folder):
            if "resume=true" in map(str.lower, options.overrides):  # the corrected command will want them
                for each in folders.with_jobs(folder):
                    resume.set_aside(each)
            folders.record_failed_start(exception, folder)
