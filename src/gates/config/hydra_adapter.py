"""All that is taken from Hydra's and OmegaConf's private modules.

`hydra.main` reads `sys.argv`, exits 1 on a bad config, and tells nobody which jobs a sweep has. So the
objects behind it are driven from here, which is why pyproject.toml holds both libraries to one minor version.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.basecontainer import BaseContainer

from gates.launch.plan import Task

OmegaConfLoader: Any = get_yaml_loader()

_own_singletons: dict[type, Singleton] = {}


@contextmanager
def own_hydra_state() -> Iterator[None]:
    """Swap Hydra's singletons and OmegaConf's resolvers for ours, since the caller may be a Hydra app too."""
    if Singleton._instances is _own_singletons:  # the resolvers must last until the outer block ends
        yield
        return
    stored = ConfigStore.instance().repo
    singletons, resolvers = Singleton._instances, BaseContainer._resolvers
    Singleton._instances, BaseContainer._resolvers = _own_singletons, dict(resolvers)
    try:
        if not _own_singletons:  # Hydra stores these two once, as it is imported
            builtin = ("hydra", "_dummy_empty_config_.yaml")
            ConfigStore.instance().repo = copy.deepcopy({name: stored[name] for name in builtin})
        yield
    finally:
        Singleton._instances, BaseContainer._resolvers = singletons, resolvers


def open_hydra(sources: Sequence[str]) -> Hydra:
    search_path = create_config_search_path(None)
    for source in sources:
        search_path.prepend("gates", source, anchor=SearchPathQuery(provider="schema"))
    return Hydra("gates", ConfigLoaderImpl(search_path))


def load_file(loader: ConfigLoader, name: str) -> DictConfig:
    """One config without those that its defaults list names. Empty where there is none."""
    found = cast(ConfigLoaderImpl, loader).repository.load_config(name)
    return cast(DictConfig, found.config) if found else OmegaConf.create()


@contextmanager
def running(config: DictConfig) -> Iterator[None]:
    """Let `${hydra:...}` resolve, as it does inside a job."""
    HydraConfig.instance().set_config(config)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = None
        OmegaConf.set_readonly(config.hydra, False)


def split_sweep(loader: ConfigLoader, overrides: list[str]) -> list[list[str]]:
    """The overrides of each job."""
    (jobs,) = BasicSweeper.split_arguments(OverridesParser.create(loader).parse_overrides(overrides), None)
    return jobs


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
    """Have Hydra's launcher call `job` on each task, which may happen on another machine."""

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
