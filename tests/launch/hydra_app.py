"""Someone else's Hydra app that calls `gates.run`. test_api.py runs it in a process of its own."""

import logging
import os
import random
import signal
import sys
from pathlib import Path

import hydra
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer

from gates import InputError, run


def global_state():
    root = logging.getLogger()
    return {
        "singletons": dict(Singleton._instances),
        "stored configs": repr(ConfigStore.instance().repo),
        "resolvers": dict(BaseContainer._resolvers),
        "logging": (root.level, list(root.handlers)),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "environment": dict(os.environ),
        "paths": (Path.cwd(), list(sys.path), list(sys.argv)),
        "random": hash(random.getstate()),
        "torch": (
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.get_default_device(),
            torch.is_autocast_enabled("cpu"),
            hash(tuple(torch.get_rng_state().tolist())),
        ),
    }


def app(config):
    folder = Path(HydraConfig.get().runtime.output_dir)
    before, own_file = global_state(), (folder / ".hydra/config.yaml").read_text()
    print(run(*config.overrides, "policy=lossless", output_dir=folder)["verdict"])
    try:
        run("policy=theirs")
    except InputError as error:
        print(error)
    after = global_state()
    assert after == before, [(before[key], after[key]) for key in before if before[key] != after[key]]
    assert (HydraConfig.get().job.name, GlobalHydra.instance().is_initialized()) == ("hydra_app", True)
    assert (config.rate, hydra.compose("settings").rate) == ("their own", "their own")
    assert (folder / ".hydra/config.yaml").read_text() == own_file


if __name__ == "__main__":
    # The names `settings`, `policy` and `unique` are also those of gates.
    ConfigStore.instance().store("settings", {"rate": "${unique:}", "overrides": []})
    ConfigStore.instance().store("theirs", {"head": "bf16"}, group="policy")
    OmegaConf.register_new_resolver("unique", lambda: "their own")
    hydra.main(version_base="1.3", config_path=None, config_name="settings")(app)()
