"""Any causal LM that transformers runs, from safetensors alone and never with a checkpoint's own code."""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch

from gates.checkpoint.architecture import describe, unsupported
from gates.checkpoint.base import Checkpoint, Model, storage_notes
from gates.checkpoint.declared import Declared
from gates.checkpoint.files import first_line, read_json, read_optional_json
from gates.checkpoint.opening import locate, open_checkpoint
from gates.checkpoint.safetensors.folder import FolderCheckpoint, FolderModel
from gates.checkpoint.safetensors.makers.base import Quantization
from gates.checkpoint.safetensors.quantization import parse_quantization
from gates.checkpoint.safetensors.shards import Shards
from gates.checkpoint.same_model import spec_differences
from gates.checkpoint.serving import Serving
from gates.checkpoint.spec import ModelSpec
from gates.checkpoint.tensors import require_finite
from gates.checkpoint.tokenizer import read_end_tokens, token_ids
from gates.common.errors import InputError
from gates.engines.transformers.configs import config_differences, context_of
from gates.engines.transformers.rebuilt import config_for, fill, rebuilds
from gates.engines.transformers.roles import find_roles
from gates.engines.transformers.stored import StoredTensors, StoredWeight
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
_DECLARATIONS = ("quantization_config", "compression_config")


class TransformersModel(Model):
    """Its modules hold fp32 weights."""

    spec: ModelSpec | None
    """Where the project's own decoder could run it too."""
    declared_without_role = Declared()
    """For the layers' quantized matrices that play no role."""
    stored_weights: dict[str, str]
    """A matrix's module, as `declared` names it -> the weight that holds it here. Experts share theirs."""

    def __init__(self, name: str, config: Any) -> None:
        self.name, self.config, self.text_config = name, config, config.get_text_config(decoder=True)
        self.vocab_size, self.layer_count = self.text_config.vocab_size, self.text_config.num_hidden_layers
        self.context = context_of(self.text_config)
        self.quantized: dict[str, StoredWeight] = {}
        """By their names in transformers, the weights that are stored quantized. Known once loaded."""
        self.skeleton = self._empty()
        """The modules, with no memory behind their weights."""
        self.roles = find_roles(self.skeleton, self.layer_count)
        self.parameter_count = sum(parameter.numel() for parameter in self.skeleton.parameters())
        self._loaded: WeakValueDictionary[torch.device, Any] = WeakValueDictionary()

    def config_differences(self, other: Model) -> Iterator[str]:
        if not isinstance(other, TransformersModel):
            return
        if self.spec and other.spec:
            yield from spec_differences(self.spec, other.spec)
        elif (ours := self._own_config()) and (theirs := other._own_config()):
            yield from config_differences(ours, theirs)
        else:
            keys = (other if self.spec else self).text_config.to_dict()
            yield f"only one has {unsupported(keys) or 'such a config'}"

    def _own_config(self) -> Any:
        """Its text decoder's, as its files have it. None where they hold no config.json."""
        return self.text_config

    def load(self, device: torch.device) -> Any:
        """One copy for each device, for as long as a caller holds it."""
        if (module := self._loaded.get(device)) is None:
            with _quiet():
                module = self._loaded[device] = self._read(device).eval().requires_grad_(False)
        return module

    @abstractmethod
    def _read(self, device: torch.device) -> Any: ...

    def _empty(self) -> Any:
        from transformers import (
            MODEL_FOR_CAUSAL_LM_MAPPING,
            AutoModelForCausalLM,
            AutoModelForImageTextToText,
        )

        causal = type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        auto: Any = AutoModelForCausalLM if causal else AutoModelForImageTextToText
        with _quiet(), torch.device("meta"):
            module = auto.from_config(copy.deepcopy(self.config), **_PLAIN)
        if module.main_input_name != "input_ids":
            raise ValueError(f"it takes {module.main_input_name}, not text alone")
        return module


class _Folder(FolderModel, TransformersModel):
    """transformers reads the config, and places the weights. The project's layouts decode quantized ones."""

    def __init__(self, name: str, folder: Path) -> None:
        self.folder, self._shards = folder, Shards(folder)
        keys = read_json(folder / "config.json")
        try:
            super().__init__(name, _read_config(folder))
        except Exception as error:  # transformers' validation raises types of many kinds.
            raise InputError(f"transformers cannot build {name} ({first_line(error)}).") from error
        text_keys = _without_declarations(keys.get("text_config") or keys)
        self.spec = _rebuildable_spec(text_keys, name)
        text_end = getattr(self.text_config, "eos_token_id", None)
        self.end_tokens = read_end_tokens(folder) or token_ids(text_end, name)
        quantization = _quantization(keys, name, folder)
        self._stored = stored = StoredTensors(name, self._shards, quantization, self.skeleton, self.roles)
        self.declared, self.declared_without_role = stored.declared, stored.declared_without_role
        self.hazards, self.stored_weights = stored.hazards, stored.weights
        kept = [form.label for form in stored.forms if not form.dequantized]
        dequantized = [form.label for form in stored.forms if form.dequantized]
        self.notes = tuple(storage_notes(name, kept=kept, dequantized=dequantized))
        if self.text_config is not self.config:
            self.notes += (f"{name}: only its text decoder ran. The rest, such as vision, was not judged.",)

    def rest_fingerprint(self) -> str | None:
        return self._stored.rest_fingerprint()

    def _read(self, device: torch.device) -> Any:
        source: dict[str, Any] = {"use_safetensors": True, "local_files_only": True}
        if self._stored.forms:
            tensors, self.quantized = self._stored.read(self.declared)
            source = {"state_dict": tensors}
        try:
            module, report = type(self.skeleton).from_pretrained(
                None if self._stored.forms else self.folder,
                config=copy.deepcopy(self.skeleton.config),
                ignore_mismatched_sizes=True,  # So that they are listed, and refused by name below.
                output_loading_info=True,
                **source | _PLAIN,
            )
        except RuntimeError as error:
            if "conversion" not in str(error):
                raise
            raise InputError(
                f"transformers cannot join the tensors of {self.name}: a part, such as an expert's matrix, "
                "is missing or misshapen. Download or export it again."
            ) from error
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{self.name} lacks the tensor {missing[0]}. Download or export it again.")
        if misshapen := sorted(report["mismatched_keys"]):
            tensor, stored, wanted = misshapen[0]
            raise InputError(
                f"{tensor} in {self.name} has the shape {list(stored)}, but the config needs {list(wanted)}. "
                "Use the config.json that belongs to these weights."
            )
        self._stored.require_placed(report["unexpected_keys"])
        for tensor, parameter in module.to(device).named_parameters():
            if parameter.numel():
                require_finite(parameter.data, tensor, self.name)
        return module


class Rebuilt(TransformersModel):
    """The project's reader supplies the weights: those of GGUF, quantized and random checkpoints."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        if not rebuilds(checkpoint.spec):
            raise InputError(
                f"The transformers engine cannot rebuild {checkpoint.name}. Set model.engine=gates."
            )
        super().__init__(checkpoint.name, config_for(checkpoint.spec, checkpoint.context))
        self._checkpoint, self.spec = checkpoint, checkpoint.spec
        self.declared, self.hazards, self.warnings = (
            checkpoint.declared,
            checkpoint.hazards,
            checkpoint.warnings,
        )
        self.stored_weights = {module: f"{module}.weight" for module in self.declared.matrices}
        self.end_tokens, self.random, self.notes = checkpoint.end_tokens, checkpoint.random, checkpoint.notes

    def _read(self, device: torch.device) -> Any:
        module = self._empty()
        self.quantized = fill(module, self._checkpoint, self.declared, device)
        return module

    def _own_config(self) -> Any:
        return _read_config(self._checkpoint.folder) if isinstance(self._checkpoint, FolderModel) else None

    def fingerprint(self) -> str:
        return self._checkpoint.fingerprint()

    def tokenizer(self) -> "PreTrainedTokenizerBase | None":
        return self._checkpoint.tokenizer()

    def vocabulary(self) -> dict[str, int]:
        return self._checkpoint.vocabulary()

    def tokenizer_fingerprint(self) -> str | None:
        return self._checkpoint.tokenizer_fingerprint()

    def serving(self) -> Serving | None:
        return self._checkpoint.serving()

    def round_codes(self) -> bool:
        if rounded := self._checkpoint.round_codes():
            self.notes = self._checkpoint.notes
        return rounded


def open_transformers(model: ModelSettings) -> TransformersModel:
    """Find or download the checkpoint and check its config. No weight is read yet."""
    if model.path is None and model.random is not None:
        return Rebuilt(open_checkpoint(model))
    path = locate(model, check_config=lambda keys: _require_runnable(keys, model.label))
    if path.is_dir():
        _require_runnable(keys := read_json(path / "config.json"), model.label)
        if _is_plain(model.label, path) or "text_config" in keys or not _rebuildable_spec(keys, model.label):
            return _Folder(model.label, path)
    return Rebuilt(open_checkpoint(model))


def as_transformers(model: Model) -> TransformersModel:
    """The same weights in transformers' modules, whichever reader opened them."""
    if isinstance(model, TransformersModel):
        return model
    if isinstance(model, FolderCheckpoint) and not (
        _is_plain(model.name, model.folder) or rebuilds(model.spec)
    ):
        return _Folder(model.name, model.folder)
    if isinstance(model, FolderCheckpoint) and _is_plain(model.name, model.folder):
        folder = _Folder(model.name, model.folder)
        folder.declared = model.declared
        return folder
    if isinstance(model, Checkpoint):
        return Rebuilt(model)
    raise TypeError(f"{type(model).__name__} offers no weights")


def _rebuildable_spec(keys: dict[str, Any], source: str) -> ModelSpec | None:
    spec = None if unsupported(keys) else describe(keys, source)[0]
    return spec if spec and rebuilds(spec) else None


def _is_plain(source: str, folder: Path) -> bool:
    return _quantization(read_json(folder / "config.json"), source, folder).maker is None


def _quantization(keys: dict[str, Any], source: str, folder: Path | None = None) -> Quantization:
    """A wrapper may declare it in the config of one of its parts."""
    parts = (keys, *(value for value in keys.values() if isinstance(value, dict)))
    declaring = next((part for part in parts if any(map(part.get, _DECLARATIONS))), keys)
    modelopt_file = None if folder is None else read_optional_json(folder / "hf_quant_config.json")
    return parse_quantization(declaring, source, modelopt_file)


def _without_declarations(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key not in _DECLARATIONS}


def _read_config(folder: Path) -> Any:
    """Without its quantization, or transformers would bring in its own kernels."""
    from transformers import AutoConfig

    with _quiet():
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        for key in _DECLARATIONS if part else ():
            vars(part).pop(key, None)
    return config


def _require_runnable(keys: dict[str, Any], source: str) -> None:
    from transformers import __version__
    from transformers.models.auto import modeling_auto

    family, text = keys.get("model_type"), keys.get("text_config")
    wraps = str(family) in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and isinstance(text, dict)
    decoders = (family, keys["text_config"].get("model_type")) if wraps else (family,)
    if not any(str(each) in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES for each in decoders):
        raise InputError(
            f"{source} has model_type={family}, which transformers {__version__} does not know as a causal "
            "LM. A checkpoint's own code is never run; a newer transformers may have this model built in."
        )
    _quantization(keys, source)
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
