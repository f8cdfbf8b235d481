"""The keys of a GGUF file that describe its model."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

from gates.common.errors import InputError


class Keys:
    """They go by their names after the architecture's, such as `block_count`."""

    def __init__(self, metadata: Mapping[str, Any], source: str) -> None:
        self.source, self.architecture = source, str(metadata.get("general.architecture"))
        prefix = f"{self.architecture}."
        self.values = {k.removeprefix(prefix): each for k, each in metadata.items() if k.startswith(prefix)}

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def positive(self, key: str, default: float | None = None) -> Any:
        """As in llama.cpp, 0 stands for the default, where there is one."""
        value = self.get(key) or default
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise InputError(
                f"{self.source} has no positive number for {self.architecture}.{key}. "
                "Convert the model again."
            )
        return value

    def require(self, accepted: Mapping[str, tuple[object, ...]]) -> None:
        """Each of these keys must be missing, or have one of its values."""
        for key, values in accepted.items():
            if key in self.values and self.values[key] not in values:
                self.refuse(key)

    def refuse(self, key: str) -> NoReturn:
        raise InputError(
            f"{self.source} has {self.architecture}.{key}={self.get(key)}, which is not run from a GGUF "
            "file. Run the model's safetensors with model.engine=transformers, or gate a server."
        )
