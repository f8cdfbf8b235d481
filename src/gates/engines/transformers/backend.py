"""The backend of `model.engine=transformers`."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from gates.checkpoint import Model
from gates.engines.protocols import Ability, Footprint
from gates.engines.transformers.base import TransformersModel
from gates.engines.transformers.configs import layer_windows
from gates.engines.transformers.engine import TransformersEngine
from gates.engines.transformers.model import as_transformers, open_transformers
from gates.engines.transformers.session import shared_length
from gates.engines.transformers.spread import Spread, share_out
from gates.engines.transformers.weights import weight_sizes
from gates.settings.policy import Policy


class TransformersBackend:
    name = "transformers"
    abilities = frozenset({Ability.LOGITS, Ability.SESSIONS})
    open = staticmethod(open_transformers)

    def __init__(self) -> None:
        self._models: dict[Model, TransformersModel] = {}
        self._spreads: dict[torch.device, Spread] = {}

    def footprint(
        self, model: Model, policies: Sequence[Policy], device: torch.device, lengths: Sequence[int]
    ) -> Footprint:
        """The matrix that is being upcast counts with the caches."""
        sizes = weight_sizes(self._opened(model), policies)
        caches = min(len(policies), 2) * _cache_bytes(self._opened(model), lengths)
        return Footprint(sizes.by_layer.total(), caches + sizes.upcasting)

    def spread(
        self, loads: Mapping[Model, Sequence[Policy]], device: torch.device, rooms: Counter[torch.device]
    ) -> None:
        sizes = (weight_sizes(self._opened(model), policies).by_layer for model, policies in loads.items())
        self._spreads[device] = share_out(sum(sizes, Counter()), device, rooms)

    def build(self, model: Model, policy: Policy, device: torch.device) -> TransformersEngine:
        return TransformersEngine(self._opened(model), policy, device, self._spreads.get(device))

    def _opened(self, model: Model) -> TransformersModel:
        if model not in self._models:
            self._models[model] = as_transformers(model)
        return self._models[model]


def _cache_bytes(model: TransformersModel, lengths: Sequence[int]) -> int:
    """In fp32, with the rows of a session padded. Keys and values are `qkv` less what `attn_out` takes."""
    shared, total = shared_length(lengths), 0
    padded = [max(length, shared) for length in lengths]
    for layer, window in enumerate(layer_windows(model.text_config)):
        widths = [
            sum(
                model.skeleton.get_parameter(matrix.name).shape[axis ^ matrix.transposed]
                for matrix in model.roles.of(role, layer)
            )
            for role, axis in (("qkv", 0), ("attn_out", 1))
        ]
        total += max(widths[0] - widths[1], 0) * sum(min(each, window or each) for each in padded)
    return torch.float32.itemsize * total
