"""Hydra, set up for one command line."""

import argparse
import io
import os
import re
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path

from hydra import version
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from gates.common.errors import InputError
from gates.common.passwords import masked, revealed
from gates.config import named_folder
from gates.config.files import SUFFIXES, ConfigFolder, check_folders, shipped_folder
from gates.config.hydra_adapter import Hydra, launch_run, launch_sweep, open_hydra, running, split_sweep
from gates.config.overrides import as_typed, for_hydra, is_hydras, key_of, labelled
from gates.config.schema import to_settings, unknown_name
from gates.launch.plan import Launcher, Plan, Task
from gates.report.ownership import HYDRA_FILES, foreign
from gates.settings.gate import ReleaseSettings
from gates.settings.run import Settings
from gates.settings.side import SIDE_KEYS, SideSettings

LAUNCHERS: dict[str, Launcher] = {
    "BasicLauncher": "basic",
    "JoblibLauncher": "joblib",
    "LocalLauncher": "submitit_local",
    "SlurmLauncher": "slurm",
}
EXTRAS = {"joblib": "joblib", "submitit_slurm": "slurm", "submitit_local": "slurm"}


class App:
    def __init__(self, config_dirs: Sequence[Path] = (), config_name: str = "config") -> None:
        check_folders(_folders(config_dirs))
        self.config_name = config_name
        self.flags = [word for folder in config_dirs for word in ("--config-dir", str(folder))]
        if config_name != "config":
            self.flags += ["--config-name", config_name]
        self.hydra = _open(config_dirs)

    def choices(self, group: str) -> list[str]:
        return self.hydra.config_loader.get_group_options(group)

    def show(self, overrides: Sequence[str], part: str, package: str | None, resolve: bool) -> str:
        with self._as_input_error(), redirect_stdout(io.StringIO()) as shown:
            self.hydra.show_cfg(self.config_name, self._given(overrides), part, package, resolve)
        return masked(shown.getvalue())

    def show_info(self, overrides: Sequence[str], topic: str) -> None:
        with self._as_input_error():
            self.hydra.show_info(topic, self.config_name, self._given(overrides))

    def complete(self, request: Sequence[str], word: str) -> None:
        """Hydra's shell completion. `request` is such as `install=bash`, and `word` is being typed."""
        # Hydra takes the program's name and the line from these, and knows neither `-m gates` nor our flags.
        program, sys.argv[0] = sys.argv[0], "gates"
        os.environ["COMP_LINE"] = f"gates {word}"
        try:
            with self._as_input_error():
                self.hydra.shell_completion(self.config_name, list(request))
        finally:
            sys.argv[0] = program

    def _given(self, overrides: Sequence[str]) -> list[str]:
        groups = self.hydra.config_loader.list_groups("")
        return [for_hydra(override, groups) for override in overrides]

    def plan(self, overrides: Sequence[str], multirun: bool) -> Plan:
        """Compose every job, so that a config that can't be composed stops all before any starts."""
        plan, subfolder = self._plan(overrides, multirun)
        if subfolder is not None and any(
            foreign(task.folder / subfolder, HYDRA_FILES) for task in plan.tasks
        ):
            # They are another Hydra app's files. Ours can be spared, since result.json holds the config too.
            plan, _ = self._plan([*overrides, "hydra.output_subdir=null"], multirun)
        return plan

    def _plan(self, overrides: Sequence[str], multirun: bool) -> tuple[Plan, str | None]:
        """The plan, and the subfolder in which Hydra saves each job's config."""
        with self._as_input_error():
            given = self._given(overrides)
            config = self._compose(given, RunMode.MULTIRUN)
            subfolder = config.hydra.output_subdir
            sweep = multirun or config.hydra.mode == RunMode.MULTIRUN
            if redirection := named_folder.redirection(config, given, sweep):
                config = self._compose([*given, *redirection], RunMode.MULTIRUN)
            if sweep:
                return self._plan_sweep(config, given), subfolder
            if any(item.is_sweep_override() for item in OverridesParser.create().parse_overrides(given)):
                self._compose(given, RunMode.RUN)  # raises Hydra's advice to add --multirun
            if _launcher(config) != "basic":
                raise InputError("hydra/launcher applies only to a sweep. Add --multirun.")
            with running(config):
                folder = Path(config.hydra.run.dir).absolute()
                task = self._task(config, [item for item in given if not is_hydras(item)], folder)
            return Plan(
                folder, [task], partial(launch_run, self.hydra.config_loader, config, task)
            ), subfolder

    def _compose(self, overrides: list[str], mode: RunMode) -> DictConfig:
        return self.hydra.config_loader.load_configuration(self.config_name, overrides, mode)

    def _plan_sweep(self, config: DictConfig, given: list[str]) -> Plan:
        loader = self.hydra.config_loader
        if not config.hydra.sweeper._target_.endswith(".BasicSweeper"):
            raise InputError("A verdict is nothing to optimize. Use hydra/sweeper=basic.")
        swept = [f"{key}={values}" for key, values in (config.hydra.sweeper.params or {}).items()]
        swept += [item for item in given if not is_hydras(item)]
        if not (jobs := split_sweep(loader, swept)):
            raise InputError(
                f"The sweep {' '.join(swept)} has no jobs, because a glob or a range matches nothing. "
                "`gates --help` lists the names."
            )
        with running(config):
            root = Path(config.hydra.sweep.dir).absolute()
        shared = set.intersection(*map(set, jobs))
        tasks, passed_over = [], []
        for number, overrides in enumerate(jobs):
            job = loader.load_sweep_config(config, overrides)
            with open_dict(job):
                job.hydra.job.num = job.hydra.job.id = number
            name = " ".join(as_typed(item) for item in overrides if item not in shared)
            with running(job):
                tasks.append(self._task(job, overrides, root / str(job.hydra.sweep.subdir), name))
                if named_folder.is_run_folder_named(config, given):
                    passed_over.append(Path(job.hydra.run.dir).absolute())
        if len({root, *(task.folder for task in tasks)}) <= len(tasks):
            raise InputError(
                "The sweep's jobs would share a folder. Put ${hydra.job.num} in hydra.sweep.subdir."
            )
        workers = config.hydra.launcher.get("n_jobs", -1)
        launch = partial(launch_sweep, loader, config, tasks, jobs)
        return Plan(root, tasks, launch, _launcher(config), workers if workers > 0 else None, passed_over)

    def _task(self, config: DictConfig, overrides: list[str], folder: Path, name: str = "") -> Task:
        typed = list(map(as_typed, overrides))
        settings = labelled(to_settings(config, list(map(key_of, typed))), typed)
        for side in vars(settings).values():
            if isinstance(side, SideSettings) and side.server.api_key_env:
                _require_unrecorded(revealed(side.server.api_key_env), config)
        arguments = [*self.flags, *(item for item in typed if key_of(item) not in ("expect", "resume"))]
        return Task(name or f"policy={settings.policy.name}", settings, folder, arguments)

    @contextmanager
    def _as_input_error(self) -> Iterator[None]:
        try:
            yield
        except MissingConfigException as error:
            raise self._missing(error.missing_cfg_file or "") from None
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            causes = [str(cause).strip() for cause in (error, error.__cause__) if cause is not None]
            message = "\n".join(filter(None, causes)).partition("\n    full_key:")[0]
            raise InputError(f"The config cannot be composed. {masked(message)}") from None

    def _missing(self, path: str) -> InputError:
        group = "hydra/launcher" if path.startswith("hydra/launcher/") else path.partition("/")[0]
        name = path.removeprefix(f"{group}/")
        if group == "hydra/launcher" and name in EXTRAS:
            return InputError(
                f"This launcher needs the `{EXTRAS[name]}` extra. "
                f"In the checkout, run: pip install '.[{EXTRAS[name]}]'"
            )
        if name.endswith(SUFFIXES):
            return InputError(f"There is no file {name}. Check the path, or give a name from `gates --help`.")
        if name == path or not self.choices(group):
            return InputError(
                f"There is no config {path}.yaml. Add the folder that holds it with --config-dir."
            )
        error = unknown_name(f"{group}={name} is not known.", name, self.choices(group))
        hints = {
            "model": "A hub id or a path goes in model.path=.",
            "prompts": "A file goes in prompts.file=.",
        }
        folder = "policy" if group in SIDE_KEYS else group
        hint = hints.get(group, f"A file of your own goes in DIR/{folder}/, with --config-dir DIR.")
        return InputError(f"{error} {hint}")


def folder_despite_errors(options: argparse.Namespace) -> Path | None:
    """Where the user will look for the results of a command line that `App` refuses."""
    loader = _open(options.config_dir).config_loader
    return named_folder.despite_errors(loader, options.config_name, options.overrides, options.multirun)


def _folders(config_dirs: Sequence[Path]) -> list[Path]:
    """The shipped folder, then the user's, each once."""
    return list(dict.fromkeys([shipped_folder(), *map(Path.resolve, config_dirs)]))


def _open(config_dirs: Sequence[Path]) -> Hydra:
    version.setbase("1.3")
    setup_globals()
    OmegaConf.register_new_resolver("unique", lambda: secrets.token_hex(4), use_cache=True, replace=True)
    # Untyped while Hydra composes, since a dotted override can't name an integer key. See `to_settings`.
    defaults = asdict(Settings())
    defaults["gate"]["release"]["max_mean_kl"] = f"${{unless_incumbent:{ReleaseSettings.max_mean_kl}}}"
    OmegaConf.register_new_resolver("unless_incumbent", _unless_incumbent, replace=True)
    ConfigStore.instance().store("settings", defaults, provider="gates")
    Plugins.instance().register(ConfigFolder)
    return open_hydra([f"gates://{folder}" for folder in _folders(config_dirs)])


def _unless_incumbent(value: float, *, _root_: DictConfig) -> float | None:
    """A default that an incumbent switches off, while the same value from the user stays."""
    return value if OmegaConf.to_container(_root_.incumbent) == asdict(Settings().incumbent) else None


def _require_unrecorded(variable: str, config: DictConfig) -> None:
    """Refuse a key that Hydra would save with a job's variables, or a launcher with its set-up commands."""
    commands = config.hydra.launcher.get("setup") or []
    if variable in config.hydra.job.env_set or any(
        re.search(rf"\b{re.escape(variable)}=(?![\"']?[$`])", each) for each in commands
    ):
        raise InputError(
            "hydra.job.env_set, hydra.job.env_copy or hydra.launcher.setup holds the key of "
            "server.api_key_env, and would write it to a file. Export the variable before you start gates."
        )


def _launcher(config: DictConfig) -> Launcher:
    return LAUNCHERS.get(config.hydra.launcher._target_.rpartition(".")[2], "other")
