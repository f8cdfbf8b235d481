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
from gates.checkpoint.quant_config import QuantConfig
from gates.checkpoint.same_model import spec_differences
from gates.checkpoint.spec import Site
from gates.engines.transformers.configs import config_differences, context_of
from gates.engines.transformers.held import Held, Recipe, hold
from gates.engines.transformers.roles import find_roles
from gates.engines.transformers.unread import Unread

# Given outright, since a config.json may name a kernel on the hub. Eager is also the one form that computes
# every model's attention in full, soft caps and sinks included.
EAGER: dict[str, Any] = {
    "attn_implementation": "eager",
    "experts_implementation": "eager",
    "dtype": torch.float32,
    "trust_remote_code": False,
}


class TransformersModel(Model):
    quantized_without_role = QuantConfig()
    """For the layers' quantized matrices that play no role."""
    stored_weights: dict[str, str]
    """A module in `quant_config` -> the parameter that holds its matrix here. Experts share one."""

    def __init__(self, name: str, config: Any) -> None:
        self.name, self.config, self.text_config = name, config, config.get_text_config(decoder=True)
        self.vocab_size, self.layer_count = self.text_config.vocab_size, self.text_config.num_hidden_layers
        self.context = context_of(self.text_config)
        self.skeleton = self._empty()
        """The modules, with no memory behind their weights."""
        self.roles = find_roles(self.skeleton, self.layer_count)
        self._held: WeakValueDictionary[object, Held] = WeakValueDictionary()

    @property
    def sites(self) -> list[Site]:
        return [(role, layer) for role, layer in self.roles.by_site if layer is not None]

    @cached_property
    def unread(self) -> Any:
        """The modules with their vectors on the CPU, and an `Unread` for each matrix."""
        with quiet():
            return self._place().eval().requires_grad_(False)

    def hold(self, weight: Unread, recipe: Recipe, device: torch.device, home: torch.device) -> Held:
        """One copy, for as long as an engine has it."""
        key = id(weight), recipe, device, home
        if (held := self._held.get(key)) is None:
            held = self._held[key] = hold(weight, recipe, device, home)
        return held

    def config_differences(self, other: Model) -> Iterator[str]:
        if not isinstance(other, TransformersModel):
            return
        ours, theirs = self.own_keys(), other.own_keys()
        if ours and theirs and not all(is_plain_decoder(text_keys(keys)) for keys in (ours, theirs)):
            yield from config_differences(self.own_config(), other.own_config())
        elif self.spec and other.spec:
            yield from spec_differences(self.spec, other.spec)
        else:
            yield f"only one has {unsupported((theirs if self.spec else ours) or {}) or 'such a config'}"

    @abstractmethod
    def own_keys(self) -> dict[str, Any] | None:
        """Those of its config.json. None where its files hold none."""

    @abstractmethod
    def own_config(self) -> Any:
        """What transformers makes of `own_keys` for the text decoder."""

    @abstractmethod
    def _place(self) -> Any: ...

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
