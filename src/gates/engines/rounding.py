"""A policy and a checkpoint's declarations -> how each matrix's input and each layer's cache is rounded."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch

from gates.checkpoint.quant_config import QuantConfig, Refusal, StoredMatrix
from gates.checkpoint.spec import Site
from gates.common.errors import InputError
from gates.formats.base import BLOCK
from gates.formats.exportable import settled_inputs
from gates.formats.fp8_cache import Fp8Cache
from gates.formats.inputs import UNROUNDED, InputScheme
from gates.formats.registry import AS_STORED, is_lossless
from gates.settings.policy import Policy

T = TypeVar("T")

FP8_FORMATS = {"row_fp8", "block_fp8", "tile_fp8"}
"""Those whose kernels also take a scale for each 128 columns of the input."""
_FP8_INPUTS = {(name, BLOCK) for name in ("fp8_token", "fp8_group", "fp8_static")}


class Rounding:
    """How a policy rounds a checkpoint's inputs and cache. A scheme that cannot run raises `InputError`."""

    def __init__(self, policy: Policy, quant_config: QuantConfig) -> None:
        self._policy, self._quant_config = policy, quant_config
        self._sites: dict[Site, list[StoredMatrix]] = defaultdict(list)
        for matrix in quant_config.matrices.values():
            self._sites[matrix.site].append(matrix)
        fp8 = quant_config.fp8_cache if policy.kv_cache == "stored" else policy.kv_cache == "fp8"
        self.kv_cache = "fp8" if fp8 else "bf16"

    def cache(self, layer: int) -> Fp8Cache | None:
        """A layer's fp8 scales, or None for a bf16 cache."""
        if self.kv_cache == "bf16":
            return None
        return _usable(self._quant_config.cache_scales, "kv_cache").get(layer, Fp8Cache())

    def inputs(self, module: str, role: str, layer: int | None, phase: str) -> InputScheme:
        return self._inputs(self._quant_config.matrices.get(module, StoredMatrix((role, layer))), phase)

    def site_inputs(self, role: str, layer: int | None, phase: str) -> list[InputScheme]:
        """The input scheme of each module of a role in a layer."""
        return [self._inputs(matrix, phase) for matrix in self._stored(role, layer)]

    def site_formats(self, role: str, layer: int | None, phase: str) -> list[str]:
        """The weight format of each such module, with the checkpoint's own in place of `bf16`."""
        return [self._format(matrix, phase) for matrix in self._stored(role, layer)]

    def _stored(self, role: str, layer: int | None) -> list[StoredMatrix]:
        return self._sites.get((role, layer), [StoredMatrix((role, layer))])

    def _format(self, matrix: StoredMatrix, phase: str) -> str:
        asked = self._quant_config.format_of(self._policy, *matrix.site)
        kept = asked == AS_STORED or (phase == "prefill" and self._policy.prefill == "bf16")
        return matrix.format if kept else asked

    def _inputs(self, matrix: StoredMatrix, phase: str) -> InputScheme:
        named, format = self._policy.activations, self._format(matrix, phase)
        declared = matrix.inputs if format == matrix.format else UNROUNDED
        if self._policy.for_export and isinstance(declared, InputScheme):
            declared = settled_inputs(declared)
        if named == "bf16":
            return UNROUNDED
        if named == "stored" or matrix.site[1] is None:
            return _usable(declared, "activations")
        if is_lossless(format):
            return UNROUNDED
        calibrated = isinstance(declared, InputScheme) and declared.name == named
        return _usable(declared, "activations") if calibrated else InputScheme(named)


def has_fp8_kernel(policy: Policy, device: torch.device) -> bool:
    """Whether the built-in engine multiplies in FP8 where a matrix `suits_fp8`, as it does on Hopper."""
    hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    return hopper and policy.kernels == "invariant"


def suits_fp8(formats: Iterable[str], schemes: Sequence[InputScheme], experts: int = 1) -> bool:
    """Whether the weights and inputs are FP8, and the modules of a matrix or an expert share their input."""
    kinds, parts = {(each.name, each.group) for each in schemes}, len(schemes) // experts
    shared = all(each == schemes[index - index % parts] for index, each in enumerate(schemes))
    return set(formats) <= FP8_FORMATS and len(kinds) == 1 and kinds <= _FP8_INPUTS and shared


def scheme_label(schemes: Iterable[InputScheme]) -> str:
    """For `Placement.activations`."""
    return "+".join(sorted({scheme.name for scheme in schemes}))


def _usable(declared: T | Refusal, setting: str) -> T:
    if isinstance(declared, Refusal):
        raise InputError(
            f"{declared.message} To judge it without that scheme, set policy.{setting}=bf16, "
            f"or baseline.{setting}=bf16 where it is the baseline."
        )
    return declared
