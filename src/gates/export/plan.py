"""A side -> how each of its matrices will be stored, or a refusal that names the nearest policy."""

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from gates.checkpoint import Checkpoint
from gates.checkpoint.spec import Site
from gates.common.errors import InputError
from gates.engines.rounding import Rounding
from gates.export.schemes import Scheme, Unloadable, scheme_of
from gates.formats.fp8_cache import Fp8Cache
from gates.formats.inputs import InputScheme
from gates.formats.registry import AS_STORED, HEAD_ONLY, head_matrices, is_lossless
from gates.settings.policy import ROLES, Policy
from gates.sides.side import Side

_FOUR_BITS = ("fp8_int4", "nvfp4", "mxfp4", "int4")


class Matrix(NamedTuple):
    role: str
    layer: int | None
    asked: str
    """The policy's format."""
    label: str
    """The format that it comes to on the checkpoint."""
    scheme: Scheme | None
    inputs: InputScheme
    modules: list[str]


@dataclass(frozen=True)
class Plan:
    matrices: list[Matrix]
    """Without a head that stays tied."""
    caches: dict[int, Fp8Cache]
    """By layer. Empty for a bf16 cache."""
    tied: bool


class Planner:
    def __init__(self, side: Side) -> None:
        assert isinstance(side.model, Checkpoint)
        self._model, self._policy = side.model, side.policy
        self.sites: list[Site] = [(role, layer) for layer in range(side.model.layer_count) for role in ROLES]
        self.sites.append(("head", None))

    def plan(self) -> Plan:
        """Raises `InputError` unless vLLM can load all of it."""
        matrices, reasons = [], []
        if self._policy.prefill != "same":
            reasons.append("it holds each matrix once, for prefill and decode alike")
        for role, layer in self.sites:
            try:
                matrices.append(self._matrix((role, layer), self._asked((role, layer))))
            except Unloadable as reason:
                reasons.append(f"{reason} ({role if layer is None else f'{role} of layer {layer}'})")
        if reasons:
            raise InputError(f"vLLM could not load this export: {reasons[0]}. {self._remedy()}")
        rounding = Rounding(self._policy, self._model.declared)
        caches = {
            layer: cache for layer in range(self._model.layer_count) if (cache := rounding.cache(layer))
        }
        tied = self._model.spec.tied_head and matrices[-1].scheme is None
        return Plan(matrices[:-1] if tied else matrices, caches, tied)

    def takes(self, site: Site, format: str, activations: str | None = None) -> bool:
        try:
            self._matrix(site, format, activations)
        except Unloadable:
            return False
        return True

    def _asked(self, site: Site) -> str:
        role, layer = site
        return self._policy.head if layer is None else self._policy.format_of(role, layer)

    def _matrix(self, site: Site, asked: str, activations: str | None = None) -> Matrix:
        role, layer = site
        modules = self._model.spec.modules(role, layer)
        policy = Policy(
            head=asked,
            layers={} if layer is None else {layer: {role: asked}},
            activations=activations or self._policy.activations,
        )
        stored = self._model.declared.matrices
        own = {module: stored[module] for module in modules if module in stored}
        rounding = Rounding(policy, replace(self._model.declared, matrices=own))
        labels = set(rounding.site_formats(role, layer, "decode"))
        inputs = set(rounding.site_inputs(role, layer, "decode"))
        if len(labels) > 1 or len(inputs) > 1:
            found = sorted(labels) if len(labels) > 1 else sorted(f"{each.name} inputs" for each in inputs)
            raise Unloadable(f"the parts of a fused matrix need one scheme, and have {' and '.join(found)}")
        (label,), (scheme,) = labels, inputs
        shapes = list(modules.values())
        return Matrix(
            role, layer, asked, label, scheme_of(label, scheme, shapes, layer is None), scheme, list(modules)
        )

    def _remedy(self) -> str:
        nearest = {site: self._nearest(site, self._policy.activations) for site in self.sites}
        overrides = ["policy.prefill=same"] if self._policy.prefill != "same" else []
        plain = {site: self._nearest(site, "bf16") for site in self.sites}
        # The weights' formats matter more than the inputs' scheme.
        if None in nearest.values() or self._changes(plain) < self._changes(nearest):
            nearest, overrides = plain, [*overrides, "policy.activations=bf16"]
        if None in nearest.values():
            return (
                "No format fits that matrix. Export from the model's bf16 checkpoint, or remove export.path."
            )
        return (
            f"The nearest policy that can be exported adds: {' '.join(overrides + self._overrides(nearest))}"
        )

    def _changes(self, formats: dict[Site, str | None]) -> int:
        return sum(format != self._asked(site) for site, format in formats.items())

    def _nearest(self, site: Site, activations: str) -> str | None:
        asked = self._asked(site)
        if is_lossless(asked) or (asked in HEAD_ONLY and AS_STORED in head_matrices(asked)):
            others = [AS_STORED, "int8", "row_fp8"]
        else:
            others = ["int4", "nvfp4"] * (asked in _FOUR_BITS) + ["row_fp8", "int8", AS_STORED]
        return next((name for name in (asked, *others) if self.takes(site, name, activations)), None)

    def _overrides(self, formats: dict[Site, str | None]) -> list[str]:
        by_role: dict[str, str | None] = {}
        single = []
        for role, layer in product(ROLES, range(self._model.layer_count)):
            if (format := formats[role, layer]) == self._asked((role, layer)):
                continue
            alike = (each for each in range(self._model.layer_count) if not self._excepted(role, each))
            if not self._excepted(role, layer) and all(formats[role, each] == format for each in alike):
                by_role[role] = format
            else:
                single.append(f"policy.layers.{layer}.{role}={format}")
        head = [f"policy.head={formats['head', None]}"] * (formats["head", None] != self._policy.head)
        return [*(f"policy.weights.{role}={format}" for role, format in by_role.items()), *single, *head]

    def _excepted(self, role: str, layer: int) -> bool:
        return role in self._policy.layers.get(layer, {})
