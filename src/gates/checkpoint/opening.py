"""Chooses the reader for a model's settings."""

from gates.checkpoint.architecture import require_family
from gates.checkpoint.base import Checkpoint
from gates.checkpoint.folder import FolderCheckpoint
from gates.checkpoint.locate import locate
from gates.checkpoint.random_weights import RandomCheckpoint
from gates.settings.model import ModelSettings


def open_checkpoint(model: ModelSettings) -> Checkpoint:
    """Find or download the checkpoint, and check its config and the shape of every tensor."""
    if model.path is None and model.random is not None:
        return RandomCheckpoint(model.name, model.random)
    path = locate(model, check_config=lambda config: require_family(config, model.label))
    return FolderCheckpoint(model.label, path)
