"""What a family needs to read its GGUF files: the description of an architecture, and a file's keys."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from gates.checkpoint.tensors import FLOATS, Expected, require_tensors
from gates.common.errors import InputError

if TYPE_CHECKING:  # Every run imports the families, and few need the gguf package.
    from gates.checkpoint.gguf.tensor import GgufTensor

Config = dict[str, Any]
"""The keys of a config.json."""
Accepted = Mapping[str, tuple[object, ...]]
"""A key -> the values that the decoder runs. The key may also be missing."""

ROPE_DIVISORS = "rope_freqs.weight"
WINDOW = "attention.sliding_window"
UNSCALED_ROPE: Accepted = {"rope.scaling.factor": (0, 1), "rope.scale_linear": (0, 1)}


class Hyperparameters:
    """A GGUF file's keys for its architecture, without that prefix (as in `block_count`), and its tensors."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, "GgufTensor"], source: str) -> None:
        self.tensors, self.source = tensors, source
        self.architecture = str(metadata.get("general.architecture"))
        prefix = f"{self.architecture}."
        self.values = {k.removeprefix(prefix): each for k, each in metadata.items() if k.startswith(prefix)}

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def positive(self, key: str, default: float | None = None) -> Any:
        """A key's number. As in llama.cpp, 0 stands for the default, where there is one."""
        value = self.get(key) or default
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise InputError(
                f"{self.source} has no positive number for {self.architecture}.{key}. "
                "Convert the model again."
            )
        return value

    def rope_divisors(self, tensor: str, rotated: int) -> list[float]:
        """The values of a tensor that holds a divisor for each pair of a head's `rotated` values."""
        expected = {tensor: Expected(FLOATS, ((rotated // 2,),))}
        require_tensors(expected, self.tensors, self.tensors, self.source)
        values = self.tensors[tensor].values()
        if not ((values > 0) & (values < math.inf)).all():
            raise InputError(f"{tensor} in {self.source} must be positive. Convert the model again.")
        return values.tolist()

    def require(self, accepted: Accepted) -> None:
        for key, values in accepted.items():
            if key in self.values and self.values[key] not in values:
                self.refuse(key)

    def refuse(self, key: str) -> NoReturn:
        raise InputError(
            f"{self.source} has {self.architecture}.{key}={self.get(key)}, which is not run from a GGUF "
            "file. Run the model's safetensors with model.engine=transformers, or gate a server."
        )


@dataclass(frozen=True)
class GgufArchitecture:
    """How llama.cpp stores and runs a family."""

    names: tuple[str, ...] = ()
    """The values of `general.architecture`."""
    config: Callable[[Hyperparameters, Config], Config] = lambda params, common: {}
    """Given the config that all architectures have in common, the keys to add to it or to replace."""
    reads: tuple[str, ...] = ()
    """The keys that `config` handles, among those that are refused for other architectures."""
    neighbours: bool = False
    """The rope pairs a head's neighbouring values, so the rows of q and k are permuted."""
    fused: tuple[str, ...] = ()
    """The tensors that may hold all matrices of a role."""
    rope_tensors: tuple[str, ...] = ()
    """The tensors that `config` reads."""
    ignores_mlp_scales: bool = False
    """llama.cpp does not apply the separate scales of the MLP and the experts."""
    ignores_window: bool = False
    """llama.cpp does not apply the file's sliding window."""


def partial_rope(rotated: int, head_dim: int) -> Config:
    """The factor is rounded up, since transformers truncates its product with `head_dim`."""
    return {"partial_rotary_factor": math.nextafter(rotated / head_dim, 1)}
