"""Which model to run."""

from dataclasses import dataclass
from typing import Any

from gates.errors import require_one_of


@dataclass
class ModelSettings:
    name: str = "model"
    """The preset's label."""
    path: str | None = None
    """A hub id, a folder or a GGUF file."""
    revision: str | None = None
    """A branch, tag or commit of a hub id."""
    random: dict[str, Any] | None = None
    """The keys of a `config.json`, for seeded random weights where there is no `path`."""
    engine: str = "gates"
    """`gates`, or `transformers` for any causal LM that transformers runs."""

    def validate(self) -> None:
        require_one_of("model.engine", self.engine, ("gates", "transformers"))
