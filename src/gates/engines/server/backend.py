"""The backend of a side that is a server or a recording. It holds no weights."""

from collections.abc import Sequence

import torch

from gates.checkpoint import Model
from gates.checkpoint.opening import locate
from gates.engines.protocols import Ability, Footprint
from gates.engines.server.model import BareModel
from gates.engines.server.probe import connect
from gates.engines.server.recording import RECORDING, Recording
from gates.engines.server.remote import Remote
from gates.settings.model import ModelSettings
from gates.settings.side import SideSettings


class ServerBackend:
    name = "server"
    abilities: frozenset[Ability] = frozenset()

    def open(self, settings: ModelSettings) -> Model:
        return BareModel(settings.label, locate(settings, bare=True))

    def footprint(
        self, model: Model, policies: Sequence[SideSettings], device: torch.device, lengths: Sequence[int]
    ) -> Footprint:
        return Footprint(0, 0)

    def build(self, model: Model, policy: SideSettings, device: torch.device) -> Remote:
        if policy.recording is not None:
            return Recording(policy.recording, model)
        if policy.server.record is not None:
            RECORDING.require_writable(policy.server.record)
        return connect(policy.server, model)
