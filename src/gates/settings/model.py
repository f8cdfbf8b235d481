"""Which model to run."""

from dataclasses import dataclass
from typing import Any


@dataclass
class ModelSettings:
    name: str = "model"
    """The preset's label."""
    path: str | None = None
    """A hub id, a folder or a GGUF file. It wins over `random`."""
    revision: str | None = None
    """A branch, tag or commit of a hub id."""
    random: dict[str, Any] | None = None
    """The keys of a `config.json`, for seeded random weights where there is no `path`."""
    engine: str = "gates"
    """`gates`, or `transformers` for any causal LM that transformers runs."""

    @property
    def label(self) -> str:
        """What really runs: `name` still holds the preset's after `model.path=` has replaced it."""
        return self.path or self.name
