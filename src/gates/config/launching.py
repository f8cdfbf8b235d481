"""Hands planned jobs to Hydra, with the config that they were planned from."""

from collections.abc import Callable, Sequence

from hydra._internal.callbacks import Callbacks
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from gates.launch.plan import Task


def launch_run(
    loader: ConfigLoader, config: DictConfig, task: Task, job: Callable[[Task], object], workers: int = 1
) -> None:
    config.hydra.mode = RunMode.RUN
    callbacks = Callbacks(config)
    callbacks.on_run_start(config=config, config_name=config.hydra.job.config_name)
    context = HydraContext(config_loader=loader, callbacks=callbacks)
    returned = run_job(lambda _: job(task), config, "hydra.run.dir", None, context)
    callbacks.on_run_end(config=config, config_name=config.hydra.job.config_name, job_return=returned)
    _ = returned.return_value  # raises what the job raised


def launch_sweep(
    loader: ConfigLoader,
    config: DictConfig,
    tasks: Sequence[Task],
    overrides: Sequence[Sequence[str]],
    job: Callable[[Task], object],
    workers: int = 1,
) -> None:
    """`job` is called wherever the launcher runs it, which may be on another machine."""

    def task_function(_: DictConfig) -> None:
        job(tasks[HydraConfig.get().job.num])

    config.hydra.mode = RunMode.MULTIRUN
    if "n_jobs" in config.hydra.launcher:
        config.hydra.launcher.n_jobs = workers
    callbacks = Callbacks(config)
    callbacks.on_multirun_start(config=config, config_name=config.hydra.job.config_name)
    context = HydraContext(config_loader=loader, callbacks=callbacks)
    launcher = Plugins.instance().instantiate_launcher(context, task_function, config)
    returns = launcher.launch(overrides, initial_job_idx=0)
    callbacks.on_multirun_end(config=config, config_name=config.hydra.job.config_name)
    for returned in returns:
        _ = returned.return_value
