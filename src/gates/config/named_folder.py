"""Finds the folder that a user named for the results, even on a command line that cannot run."""

import difflib
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from gates.common.errors import InputError
from gates.config.hydra_adapter import load_file, running
from gates.config.overrides import for_hydra, is_hydras, key_of

RUN, SWEEP = "hydra.run.dir", "hydra.sweep.dir"
_UNUSABLE = (HydraException, OmegaConfBaseException, InputError, ValueError)
_VARIES_BY_JOB = re.compile(r"\$\{(?!oc\.env:|now:)")


def is_run_folder_named(config: DictConfig, overrides: Sequence[str]) -> bool:
    """Whether hydra.run.dir is typed, or is the only folder named, so that a sweep is looked for there."""
    return RUN in map(key_of, overrides) or (_is_named(config, RUN) and not _is_named(config, SWEEP))


def redirection(config: DictConfig, overrides: Sequence[str], sweep: bool) -> list[str]:
    """The override that sends a sweep to hydra.run.dir, or a run to hydra.sweep.dir, if only it is named."""
    own, other = (SWEEP, RUN) if sweep else (RUN, SWEEP)
    typed = set(map(key_of, overrides))
    if own in typed or not (is_run_folder_named(config, overrides) if sweep else other in typed):
        return []
    if sweep and _VARIES_BY_JOB.search(_written(config, RUN)):
        return []
    return [f"{own}=${{{other}}}"]


def despite_errors(loader: ConfigLoader, name: str, overrides: Sequence[str], multirun: bool) -> Path | None:
    """The folder of a run that cannot start. None if none is named, or its name uses an invalid setting."""
    with suppress(*_UNUSABLE):
        config = _usable_part(loader, name, overrides)
        sweep = multirun or config.hydra.mode == RunMode.MULTIRUN
        own, other = (SWEEP, RUN) if sweep else (RUN, SWEEP)
        key = other if redirection(config, overrides, sweep) else own
        if _is_named(config, key) or key in map(key_of, overrides):
            with running(config):
                return Path(str(OmegaConf.select(config, key))).absolute()
    return None


def _usable_part(loader: ConfigLoader, name: str, overrides: Sequence[str]) -> DictConfig:
    """The config from the valid overrides. The settings that the invalid ones name are removed from it."""
    kept: list[str] = []
    unknown = []
    try:
        config = loader.load_configuration(name, [], RunMode.MULTIRUN)
    except _UNUSABLE:
        config = loader.load_configuration("config", [], RunMode.MULTIRUN)
        unknown = [str(key) for key in config if key != "hydra"]
        overrides, files, name = [*filter(is_hydras, overrides)], [name, *_experiments(overrides)], "config"
    else:
        files = []
    for override in overrides:
        try:
            given = for_hydra(override, loader.list_groups(""))
            config = loader.load_configuration(name, [*kept, given], RunMode.MULTIRUN)
            kept.append(given)
        except _UNUSABLE:
            unknown.append(key_of(override))
            files += _experiments([override])
    for file in files:
        for key in {RUN, SWEEP} - set(map(key_of, kept)):
            with suppress(*_UNUSABLE):
                OmegaConf.update(config, key, _written(load_file(loader, file), key))
    for key in unknown:
        _erase(config, key)
        config.hydra.job.override_dirname = config.hydra.runtime.choices = MISSING
    return config


def _experiments(overrides: Sequence[str]) -> list[str]:
    return [f"experiment/{item.partition('=')[2]}" for item in overrides if key_of(item) == "experiment"]


def _erase(config: DictConfig, key: str) -> None:
    """Remove the setting that `key` names, or most likely meant."""
    head, _, rest = key.partition(".")
    for name in difflib.get_close_matches(head, [str(each) for each in config if each != "hydra"], n=1):
        if rest and isinstance(section := config.get(name), DictConfig):
            _erase(section, rest)
        else:
            with open_dict(config):
                del config[name]


def _written(config: DictConfig, key: str) -> str:
    """The folder under `key`, before its interpolations."""
    section = OmegaConf.to_container(OmegaConf.select(config, key.removesuffix(".dir")))
    if not isinstance(section, dict) or "dir" not in section:
        raise ValueError(f"{key} is not set.")
    return str(section["dir"])


def _is_named(config: DictConfig, key: str) -> bool:
    return "${unique:}" not in _written(config, key)
