"""The backend over transformers. It also runs a model that the project's own reader has opened."""

from collections.abc import Sequence

import torch

from gates.checkpoint import Model
from gates.engines.protocols import Ability, Footprint
from gates.engines.transformers.engine import TransformersEngine, weight_bytes
from gates.engines.transformers.model import open_transformers
from gates.settings.policy import Policy


class TransformersBackend:
    name = "transformers"
    abilities = frozenset({Ability.LOGITS, Ability.SESSIONS})
    open = staticmethod(open_transformers)
    build = TransformersEngine

    def footprint(
        self, model: Model, policies: Sequence[Policy], device: torch.device, lengths: Sequence[int]
    ) -> Footprint:
        return Footprint(weight_bytes(model, policies), 0)
