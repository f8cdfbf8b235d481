"""A side's weights as the project's own engine runs them, one matrix at a time, for an export."""

import torch

from gates.checkpoint import Checkpoint
from gates.engines.native.backend import NativeBackend
from gates.engines.native.weights import WeightKey
from gates.engines.protocols import Backend
from gates.formats.base import Weight
from gates.formats.exportable import joined


class JudgedWeights:
    """From when it is made, each matrix that an engine loads leaves a hash of its codes and scales."""

    def __init__(self, backend: Backend, checkpoint: Checkpoint, device: torch.device) -> None:
        assert isinstance(backend, NativeBackend)
        self._store = backend.store(checkpoint, device)
        self._digests: dict[WeightKey, list[str]] = {}
        self._store.digests = self._digests

    def parts(self, role: str, layer: int | None, format: str) -> list[Weight]:
        """One for each module, made again from the checkpoint."""
        parts, _ = self._store.convert(self._store.key(role, layer, format, for_export=True))
        return list(map(joined, parts))

    def digests(self, role: str, layer: int | None, format: str) -> list[str]:
        """The `codes_digest` of each, from when it was loaded to run."""
        key = self._store.key(role, layer, format, for_export=True)
        if role == "embedding" and key not in self._digests:  # the tied head served as it
            key = self._store.key("head", None, format, for_export=False)
        return self._digests[key]
