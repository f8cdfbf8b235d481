"""The backend of the project's own decoder."""

from collections.abc import Sequence

import torch

from gates.checkpoint import Checkpoint, Model, open_checkpoint
from gates.engines.native import memory
from gates.engines.native.engine import NativeEngine
from gates.engines.native.weights import WeightStore
from gates.engines.protocols import Ability, Footprint
from gates.engines.rounding import Rounding
from gates.settings.policy import Policy


class NativeBackend:
    name = "gates"
    abilities = frozenset(Ability)
    open = staticmethod(open_checkpoint)

    def __init__(self) -> None:
        self._stores: dict[tuple[Model, torch.device], WeightStore] = {}

    def footprint(
        self, model: Model, policies: Sequence[Policy], device: torch.device, lengths: Sequence[int]
    ) -> Footprint:
        assert isinstance(model, Checkpoint)
        weights = memory.weight_bytes(model, policies, device)
        kinds = [Rounding(policy, model.quant_config).kv_cache for policy in policies]
        caches = sorted(memory.cache_bytes(model.spec, lengths, device, kind) for kind in kinds)
        return Footprint(weights, sum(caches[-2:]))

    def build(self, model: Model, policy: Policy, device: torch.device) -> NativeEngine:
        assert isinstance(model, Checkpoint)
        return NativeEngine(self.store(model, device), policy)

    def store(self, model: Checkpoint, device: torch.device) -> WeightStore:
        return self._stores.setdefault((model, device), WeightStore(model, device))
