"""Which model to run."""

import math
from dataclasses import dataclass
from typing import Any

from gates.common.errors import InputError


@dataclass
class ModelSettings:
    name: str = "model"
    """The preset's label."""
    path: str | None = None
    """The original model: a hub id, a folder, or a GGUF or APR file. It replaces the preset's."""
    revision: str | None = None
    """A branch, tag or commit of a hub id."""
    random: dict[str, Any] | None = None
    """The keys of a `config.json`, for seeded random weights where there is no `path`."""
    engine: str = "auto"
    """`gates` for the built-in engine, or `transformers`. `auto` prefers the built-in one."""
    max_memory_gib: float | None = None
    """The most weights on one GPU, in `transformers`. The rest go to other GPUs, then to the host."""

    @property
    def label(self) -> str:
        """What really runs: `name` still holds the preset's after `model.path=` has replaced it."""
        return self.path or self.name

    def validate(self) -> None:
        if self.max_memory_gib is None:
            return
        if not 0 <= self.max_memory_gib < math.inf:
            raise InputError(f"model.max_memory_gib={self.max_memory_gib} is no size. Give 0 or more.")
        if self.engine == "gates":
            raise InputError(
                "model.max_memory_gib spreads a model only in model.engine=transformers. "
                "Set that, or remove it."
            )
