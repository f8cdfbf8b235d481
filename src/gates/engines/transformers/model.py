"""Opens any causal LM that transformers runs, never with a checkpoint's own code or pickles."""

from typing import Any

from gates.checkpoint.base import Checkpoint, Model
from gates.checkpoint.files import read_json
from gates.checkpoint.opening import locate, open_checkpoint
from gates.checkpoint.safetensors.folder import FolderCheckpoint
from gates.checkpoint.safetensors.quantization import parse_quantization
from gates.checkpoint.safetensors.shards import NOT_FOR_TRANSFORMERS, WEIGHTS_KEY
from gates.common.errors import InputError
from gates.engines.transformers.base import TransformersModel
from gates.engines.transformers.folder import Folder
from gates.engines.transformers.from_checkpoint import CheckpointModel
from gates.settings.model import ModelSettings


def open_transformers(model: ModelSettings) -> TransformersModel:
    """Find or download the checkpoint and check its config. No weight is read yet."""
    if model.path is None and model.random is not None:
        return CheckpointModel(open_checkpoint(model))
    path = locate(model, check_config=lambda keys: _require_runnable(keys, model.label))
    if path.is_dir():
        _require_runnable(read_json(path / "config.json"), model.label)
        return Folder(model.label, path)
    return CheckpointModel(open_checkpoint(model))


def as_transformers(model: Model) -> TransformersModel:
    """The same weights in transformers' modules, whichever reader opened them."""
    if isinstance(model, TransformersModel):
        return model
    if isinstance(model, FolderCheckpoint):
        return Folder(model.name, model.folder)
    if isinstance(model, Checkpoint):
        return CheckpointModel(model)
    raise TypeError(f"{type(model).__name__} offers no weights")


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
    parse_quantization(keys, source)
    if keys.get(WEIGHTS_KEY) and keys[WEIGHTS_KEY] != NOT_FOR_TRANSFORMERS:
        raise InputError(
            f"The config of {source} names its own weights file (transformers_weights). Remove that key, "
            "and store the weights as model.safetensors."
        )
