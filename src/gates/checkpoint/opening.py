"""Chooses the reader for a model's settings."""

from importlib.util import find_spec
from typing import Any

from gates.checkpoint.architecture import describe
from gates.checkpoint.base import Checkpoint
from gates.checkpoint.locate import locate
from gates.checkpoint.random_weights import RandomCheckpoint
from gates.checkpoint.safetensors.folder import FolderCheckpoint
from gates.checkpoint.safetensors.quantization import parse_quantization
from gates.common.errors import InputError
from gates.settings.model import ModelSettings


def open_checkpoint(model: ModelSettings) -> Checkpoint:
    """Find or download the checkpoint, and check its config and the shape of every tensor."""
    if model.path is None and model.random is not None:
        return RandomCheckpoint(model.name, model.random)

    def check_config(config: dict[str, Any]) -> None:
        describe(config, model.label)
        parse_quantization(config, model.label)

    path = locate(model, check_config)
    if path.is_dir():
        return FolderCheckpoint(model.label, path)
    if find_spec("gguf") is None:
        raise InputError(f"{path} is a GGUF file, which needs the gguf package. Run `pip install gguf`.")
    from gates.checkpoint.gguf.file import GgufCheckpoint

    return GgufCheckpoint(model.label, path)
