"""The backend of a side that gives no token ids. It reads nothing of any model."""

from collections.abc import Sequence

import torch

from gates.checkpoint import Model
from gates.engines.protocols import Ability, Footprint, Runner
from gates.engines.text.endpoint import Endpoint
from gates.engines.text.samples import LoggedSamples
from gates.settings.model import ModelSettings
from gates.settings.side import SideSettings


class NoModel(Model):
    """In place of `model=`, in a run that needs neither weights nor a tokenizer."""

    def __init__(self) -> None:
        self.name, self.end_tokens = "", frozenset()
        self.vocab_size = self.layer_count = self.context = 0
        self.fingerprint, self.tokenizer = lambda: "", lambda: None


class TextBackend:
    name = "text"
    abilities: frozenset[Ability] = frozenset()

    def open(self, settings: ModelSettings) -> Model:
        return NoModel()

    def footprint(
        self, model: Model, policies: Sequence[SideSettings], device: torch.device, lengths: Sequence[int]
    ) -> Footprint:
        return Footprint(0, 0)

    def build(self, model: Model, policy: SideSettings, device: torch.device) -> Runner:
        return Endpoint(policy.server) if policy.scores is None else LoggedSamples()
