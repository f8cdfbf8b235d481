"""Files on disk -> a model description and named tensors."""

from gates.checkpoint.base import Checkpoint, Model
from gates.checkpoint.opening import open_checkpoint
from gates.checkpoint.same_model import require_same_model

__all__ = ["Checkpoint", "Model", "open_checkpoint", "require_same_model"]
