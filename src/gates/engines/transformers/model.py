"""Opens any causal LM that transformers runs, never with a checkpoint's own code or pickles."""

from pathlib import Path
from typing import Any

from gates.checkpoint.architecture import is_plain_decoder
from gates.checkpoint.base import Checkpoint, Model
from gates.checkpoint.files import read_json
from gates.checkpoint.opening import locate, open_checkpoint
from gates.checkpoint.safetensors.folder import FolderCheckpoint
from gates.common.errors import InputError
from gates.engines.transformers.base import TransformersModel
from gates.engines.transformers.folder import Folder, quantization_of
from gates.engines.transformers.rebuilt import Rebuilt
from gates.settings.model import ModelSettings


def open_transformers(model: ModelSettings) -> TransformersModel:
    """Find or download the checkpoint and check its config. No weight is read yet."""
    if model.path is None and model.random is not None:
        return Rebuilt(open_checkpoint(model))
    path = locate(model, check_config=lambda keys: _require_runnable(keys, model.label))
    if path.is_dir():
        _require_runnable(read_json(path / "config.json"), model.label)
        if not _is_rebuilt(model.label, path):
            return Folder(model.label, path)
    return Rebuilt(open_checkpoint(model))


def as_transformers(model: Model) -> TransformersModel:
    """The same weights in transformers' modules, whichever reader opened them."""
    if isinstance(model, TransformersModel):
        return model
    if isinstance(model, FolderCheckpoint) and not _is_rebuilt(model.name, model.folder):
        folder = Folder(model.name, model.folder)
        if is_plain_decoder(read_json(model.folder / "config.json")):  # Both name its modules alike.
            folder.quant_config = model.quant_config
        return folder
    if isinstance(model, Checkpoint):
        return Rebuilt(model)
    raise TypeError(f"{type(model).__name__} offers no weights")


def _is_rebuilt(source: str, folder: Path) -> bool:
    """As release 0.1 ran such a folder, on whose bits its files of tokens rest."""
    keys = read_json(folder / "config.json")
    return is_plain_decoder(keys) and quantization_of(keys, source, folder).maker is not None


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
    quantization_of(keys, source)
    if keys.get("transformers_weights"):
        raise InputError(
            f"The config of {source} names its own weights file (transformers_weights). Remove that key, "
            "and store the weights as model.safetensors."
        )
