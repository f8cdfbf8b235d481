"""How a checkpoint is quantized: each matrix's stored format, the scheme of its input, and the KV cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gates.checkpoint.spec import Site
from gates.formats.base import Weight
from gates.formats.fp8_cache import Fp8Cache
from gates.formats.inputs import UNROUNDED, InputScheme
from gates.formats.row_fp8 import RowFp8
from gates.settings.policy import Policy


class Refusal(NamedTuple):
    """Stands in for a declared scheme that cannot run. Only a run that needs the scheme is refused."""

    message: str


@dataclass(frozen=True)
class StoredMatrix:
    site: Site
    format: str = "bf16"
    inputs: InputScheme | Refusal = UNROUNDED
    fused_scale: float | None = None
    """The larger FP8 scale of another part of its fused matrix, to which a server rounds it again."""


@dataclass(frozen=True)
class QuantConfig:
    matrices: Mapping[str, StoredMatrix] = field(default_factory=dict)
    """By module. A site with no entry holds plain weights."""
    fp8_cache: bool = False
    cache_scales: Mapping[int, Fp8Cache] | Refusal = field(default_factory=dict)
    """By layer. A checkpoint may hold them without declaring an fp8 cache."""

    def format_of(self, policy: Policy, role: str, layer: int | None) -> str:
        """The format that the policy gives this role and layer on this checkpoint."""
        return policy.format_of(role, layer, (role, layer) in self._quantized_sites)

    @cached_property
    def _quantized_sites(self) -> set[Site]:
        return {matrix.site for matrix in self.matrices.values() if matrix.format != "bf16"}

    def fused(self, module: str, weight: Weight) -> Weight:
        """A module's stored weight, as a server holds it once it has fused the parts of a matrix."""
        if module not in self.matrices or (scale := self.matrices[module].fused_scale) is None:
            return weight
        assert isinstance(weight, RowFp8)
        return weight.rescaled(scale)
