"""Any causal LM that transformers runs, from safetensors alone and never with a checkpoint's own code."""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch

from gates.checkpoint.base import Checkpoint, Model
from gates.checkpoint.families import FAMILIES
from gates.checkpoint.files import first_line, read_json
from gates.checkpoint.opening import locate, open_checkpoint
from gates.checkpoint.safetensors.folder import FolderCheckpoint, FolderModel
from gates.checkpoint.safetensors.shards import Shards
from gates.checkpoint.tensors import require_finite
from gates.checkpoint.tokenizer import read_end_tokens, token_ids
from gates.common.errors import InputError
from gates.engines.transformers.rebuilt import config_for, fill
from gates.settings.model import ModelSettings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Given outright, since a config.json may name a kernel on the hub. Eager is also the one form that computes
# every model's attention in full, soft caps and sinks included.
_PLAIN: dict[str, Any] = {
    "attn_implementation": "eager",
    "experts_implementation": "eager",
    "dtype": torch.float32,
    "trust_remote_code": False,
}
_UNLIMITED = 1 << 30
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


class TransformersModel(Model):
    """Its modules hold fp32 weights."""

    def __init__(self, name: str, config: Any) -> None:
        self.name, self.config = name, config
        text = config.get_text_config(decoder=True)
        self.vocab_size, self.layer_count = text.vocab_size, text.num_hidden_layers
        limits = (getattr(text, key, None) for key in _CONTEXT_KEYS)
        self.context = next((limit for limit in limits if limit and limit > 0), _UNLIMITED)
        self.stored_formats: dict[str, str] = {}
        """Module -> format, for the matrices that the checkpoint stores quantized. Known once loaded."""
        self.skeleton = self._empty()
        """The modules, with no memory behind their weights."""
        self.parameter_count = sum(parameter.numel() for parameter in self.skeleton.parameters())
        self._loaded: WeakValueDictionary[torch.device, Any] = WeakValueDictionary()

    def load(self, device: torch.device) -> Any:
        """One copy for each device, for as long as a caller holds it."""
        if (module := self._loaded.get(device)) is None:
            with _quiet():
                module = self._loaded[device] = self._read(device).eval().requires_grad_(False)
        return module

    @abstractmethod
    def _read(self, device: torch.device) -> Any: ...

    def _empty(self) -> Any:
        from transformers import AutoModelForCausalLM

        with _quiet(), torch.device("meta"):
            return AutoModelForCausalLM.from_config(copy.deepcopy(self.config), **_PLAIN)


class _Folder(FolderModel, TransformersModel):
    """transformers reads the config and the weights itself."""

    def __init__(self, name: str, folder: Path) -> None:
        from transformers import AutoConfig

        self.folder, self._shards = folder, Shards(folder)
        try:
            with _quiet():
                config = AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
            super().__init__(name, config)
        except Exception as error:  # transformers' validation raises types of many kinds.
            raise InputError(f"transformers cannot build {name} ({first_line(error)}).") from error
        text_end = getattr(config.get_text_config(decoder=True), "eos_token_id", None)
        self.end_tokens = read_end_tokens(folder) or token_ids(text_end, name)

    def _read(self, device: torch.device) -> Any:
        from transformers import AutoModelForCausalLM

        loaded: Any = AutoModelForCausalLM.from_pretrained(
            self.folder,
            use_safetensors=True,
            local_files_only=True,
            ignore_mismatched_sizes=True,  # So that they are listed, and refused by name below.
            output_loading_info=True,
            **_PLAIN,
        )
        module, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{self.name} lacks the tensor {missing[0]}. Download or export it again.")
        if misshapen := sorted(report["mismatched_keys"]):
            tensor, stored, wanted = misshapen[0]
            raise InputError(
                f"{tensor} in {self.name} has the shape {list(stored)}, but the config needs {list(wanted)}. "
                "Use the config.json that belongs to these weights."
            )
        for tensor, parameter in module.to(device).named_parameters():
            if parameter.numel():
                require_finite(parameter.data, tensor, self.name)
        return module


class Rebuilt(TransformersModel):
    """The project's reader supplies the weights: those of GGUF, quantized and random checkpoints."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.name, config_for(checkpoint.spec, checkpoint.context))
        self._checkpoint = checkpoint
        self.end_tokens, self.random, self.notes = checkpoint.end_tokens, checkpoint.random, checkpoint.notes

    def _read(self, device: torch.device) -> Any:
        module = self._empty()
        self.stored_formats = fill(module, self._checkpoint, device)
        return module

    def fingerprint(self) -> str:
        return self._checkpoint.fingerprint()

    def tokenizer(self) -> "PreTrainedTokenizerBase | None":
        return self._checkpoint.tokenizer()


def open_transformers(model: ModelSettings) -> TransformersModel:
    """Find or download the checkpoint and check its config. No weight is read yet."""
    if model.path is None and model.random is not None:
        return Rebuilt(open_checkpoint(model))
    path = locate(model, check_config=lambda keys: _require_runnable(keys, model.label))
    if path.is_dir():
        _require_runnable(read_json(path / "config.json"), model.label)
    return _Folder(model.label, path) if _is_plain(path) else Rebuilt(open_checkpoint(model))


def as_transformers(model: Model) -> TransformersModel:
    """The same weights in transformers' modules, whichever reader opened them."""
    if isinstance(model, TransformersModel):
        return model
    if isinstance(model, FolderCheckpoint) and _is_plain(model.folder):
        return _Folder(model.name, model.folder)
    if isinstance(model, Checkpoint):
        return Rebuilt(model)
    raise TypeError(f"{type(model).__name__} offers no weights")


def _is_plain(path: Path) -> bool:
    if not path.is_dir() or (path / "hf_quant_config.json").exists():
        return False
    return not _is_quantized(read_json(path / "config.json"))


def _is_quantized(keys: dict[str, Any]) -> bool:
    nested = (value for value in keys.values() if isinstance(value, dict))
    return any(part.get("quantization_config") for part in (keys, *nested))


def _require_runnable(keys: dict[str, Any], source: str) -> None:
    from transformers import __version__
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    family = keys.get("model_type")
    if not isinstance(family, str) or family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise InputError(
            f"{source} has model_type={family}, which transformers {__version__} does not know as a causal "
            "LM. A checkpoint's own code is never run; a newer transformers may have this model built in."
        )
    if _is_quantized(keys) and family not in FAMILIES:
        raise InputError(
            f"{source} is a quantized {family} checkpoint, and those are read only for "
            f"{', '.join(FAMILIES)}. Give the original, and name the formats in the policy."
        )
    if keys.get("transformers_weights"):
        raise InputError(
            f"The config of {source} names its own weights file (transformers_weights). Remove that key, "
            "and store the weights as model.safetensors."
        )


@contextmanager
def _quiet() -> Iterator[None]:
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
