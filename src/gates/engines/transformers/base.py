"""What a model offers in transformers, whichever reader supplies its weights."""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch

from gates.checkpoint.architecture import is_plain_decoder, text_keys, unsupported
from gates.checkpoint.base import Model
from gates.checkpoint.same_model import spec_differences
from gates.checkpoint.spec import Site
from gates.engines.transformers.configs import config_differences, context_of
from gates.engines.transformers.lazy import LazyTensor
from gates.engines.transformers.loaded import LoadedWeight, LoadPlan, load_weight
from gates.engines.transformers.roles import find_roles

# Given outright, since a config.json may name a kernel on the hub. Eager is also the one form that computes
# every model's attention in full, soft caps and sinks included.
EAGER: dict[str, Any] = {
    "attn_implementation": "eager",
    "experts_implementation": "eager",
    "dtype": torch.float32,
    "trust_remote_code": False,
}


class TransformersModel(Model):
    keys: dict[str, Any] | None = None
    """The keys of its config.json. None where its files hold none."""
    stored_weights: dict[str, str]
    """A module in `quant_config` -> the parameter that holds its matrix here. Experts share one."""

    def __init__(self, name: str, config: Any) -> None:
        self.name, self.config, self.text_config = name, config, config.get_text_config(decoder=True)
        self.vocab_size, self.layer_count = self.text_config.vocab_size, self.text_config.num_hidden_layers
        self.context = context_of(self.text_config)
        self.skeleton = self._empty()
        """The modules, with no memory behind their weights."""
        self.roles = find_roles(self.skeleton, self.layer_count)
        self._loaded: WeakValueDictionary[object, LoadedWeight] = WeakValueDictionary()

    @property
    def sites(self) -> list[Site]:
        return [(role, layer) for role, layer in self.roles.by_site if layer is not None]

    @cached_property
    def lazy_module(self) -> Any:
        """The modules with their vectors on the CPU, and a `LazyTensor` for each matrix."""
        with quiet():
            return self._place().eval().requires_grad_(False)

    def load_weight(
        self, weight: LazyTensor, plan: LoadPlan, device: torch.device, home: torch.device
    ) -> LoadedWeight:
        """Engines that load a weight alike share one copy, which lives as long as one of them."""
        key = id(weight), plan, device, home
        if (loaded := self._loaded.get(key)) is None:
            loaded = self._loaded[key] = load_weight(weight, plan, device, home)
        return loaded

    def config_differences(self, other: Model) -> Iterator[str]:
        if not isinstance(other, TransformersModel):
            return
        ours, theirs = self.keys, other.keys
        if ours and theirs and not all(is_plain_decoder(text_keys(keys)) for keys in (ours, theirs)):
            yield from config_differences(self.text_config, other.text_config)
        elif self.spec and other.spec:
            yield from spec_differences(self.spec, other.spec)
        else:
            yield f"only one has {unsupported((theirs if self.spec else ours) or {}) or 'such a config'}"

    @abstractmethod
    def _place(self) -> Any:
        """Builds `lazy_module`."""

    def _empty(self) -> Any:
        from transformers import (
            MODEL_FOR_CAUSAL_LM_MAPPING,
            AutoModelForCausalLM,
            AutoModelForImageTextToText,
        )

        causal = type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        auto: Any = AutoModelForCausalLM if causal else AutoModelForImageTextToText
        with quiet(), torch.device("meta"):
            module = auto.from_config(copy.deepcopy(self.config), **EAGER)
        if module.main_input_name != "input_ids":
            raise ValueError(f"it takes {module.main_input_name}, not text alone")
        return module


@contextmanager
def quiet() -> Iterator[None]:
    """What transformers would warn of while loading is refused here, with a message of its own."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
