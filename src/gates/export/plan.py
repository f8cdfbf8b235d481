"""A side -> how each of its matrices will be stored, or a refusal that names the nearest policy."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from gates.checkpoint import Checkpoint
from gates.checkpoint.spec import Site
from gates.common.errors import InputError
from gates.engines.rounding import Rounding
from gates.export.remedy import Formats, nearest_overrides
from gates.export.schemes import Scheme, Unloadable, experts_scheme, scheme_of
from gates.formats.fp8_cache import Fp8Cache
from gates.formats.inputs import InputScheme
from gates.formats.row_fp8 import RowFp8
from gates.settings.policy import EXPERT_ROLES, Policy
from gates.sides.side import Side


class PlannedMatrix(NamedTuple):
    """How one role of one layer, or the head, will be stored."""

    role: str
    layer: int | None
    asked: str
    """The policy's format."""
    label: str
    """The format that is written: `asked`, or the checkpoint's own where the policy keeps it."""
    scheme: Scheme | None
    inputs: dict[str, InputScheme]
    """By module, in the role's order. Only experts differ, in their scales."""


@dataclass(frozen=True)
class Plan:
    matrices: list[PlannedMatrix]
    """A head that stays tied is not among them."""
    caches: dict[int, Fp8Cache]
    """By layer. Empty for a bf16 cache."""
    tied: bool

    @property
    def scales_by_head(self) -> bool:
        return any(len(part) > 1 for cache in self.caches.values() for part in (cache.q, cache.k, cache.v))


class Planner:
    """Plans by units. A unit is the sites with one scheme in vLLM: a layer's expert roles, or one site."""

    def __init__(self, side: Side) -> None:
        assert isinstance(side.model, Checkpoint)
        self._model, self._policy = side.model, side.policy
        self.sites: list[Site] = [*side.model.spec.sites(), ("head", None)]

    def plan(self) -> Plan:
        """Raises `InputError` unless vLLM can load all of it."""
        policy, spec, quant_config = self._policy, self._model.spec, self._model.quant_config
        units = [
            {site: quant_config.format_of(policy, *site) for site in unit}
            for unit in dict.fromkeys(map(_unit, self.sites))
        ]
        matrices, reasons, overrides = [], [], []
        if policy.prefill != "same":
            reasons.append("it holds each matrix once, for prefill and decode alike")
            overrides.append("policy.prefill=same")
        for unit in units:
            try:
                matrices += self._matrices(unit, policy.activations)
            except Unloadable as reason:
                reasons.append(f"{reason} ({_site_name(*next(iter(unit)))})")
        rounding = Rounding(policy, quant_config)
        caches = {layer: cache for layer in range(spec.layers) if (cache := rounding.cache(layer))}
        plan = Plan(matrices, caches, tied=False)
        if plan.scales_by_head and len({each.kv_heads for each in spec.attention}) > 1:
            reasons.append("cache scales by head need as many KV heads in every layer")
            overrides.append("policy.kv_cache=bf16")
        if reasons:
            raise InputError(
                f"vLLM could not load this export: {reasons[0]}. {self._remedy(units, overrides)}"
            )
        return Plan(matrices[:-1], caches, tied=True) if spec.tied_head and not matrices[-1].scheme else plan

    def takes(self, site: Site, format: str) -> bool:
        """Whether vLLM loads the site's whole unit in that format."""
        return self._loads(dict.fromkeys(_unit(site), format), self._policy.activations)

    def _remedy(self, units: list[Formats], overrides: list[str]) -> str:
        nearest = nearest_overrides(self._policy, self._model.quant_config, units, self._loads)
        if nearest is None:
            return (
                "No format fits that matrix. Export from the model's bf16 checkpoint, or remove export.path."
            )
        return f"The nearest policy that can be exported adds: {' '.join(overrides + nearest)}"

    def _loads(self, unit: Formats, activations: str) -> bool:
        try:
            self._matrices(unit, activations)
        except Unloadable:
            return False
        return True

    def _matrices(self, unit: Formats, activations: str) -> list[PlannedMatrix]:
        matrices = [self._matrix(site, asked, activations) for site, asked in unit.items()]
        if matrices[0].role not in EXPERT_ROLES:
            return matrices
        spec, (gate_up, down) = self._model.spec, matrices
        scheme = experts_scheme(gate_up.scheme, down.scheme, spec.hidden_size)
        if scheme and scheme.one_scale and not all(map(self._has_one_scale, matrices)):
            raise Unloadable("experts with static FP8 inputs need one scale for each matrix")
        return [matrix._replace(scheme=scheme) for matrix in matrices]

    def _matrix(self, site: Site, asked: str, activations: str) -> PlannedMatrix:
        role, layer = site
        spec, stored = self._model.spec, self._model.quant_config.matrices
        modules = spec.modules(role, layer)
        layers = {} if layer is None else {layer: {role: asked}}
        rounding = Rounding(
            Policy(head=asked, layers=layers, activations=activations, for_export=True),
            replace(
                self._model.quant_config, matrices={each: stored[each] for each in modules if each in stored}
            ),
        )
        inputs = {module: rounding.inputs(module, role, layer, "decode") for module in modules}
        labels = set(rounding.site_formats(role, layer, "decode"))
        own_scales = role in EXPERT_ROLES
        kinds = {replace(each, scale=1.0) if own_scales and each.scale else each for each in inputs.values()}
        if len(labels) > 1 or len(kinds) > 1:
            found = sorted(labels) if len(labels) > 1 else sorted(f"{each.name} inputs" for each in kinds)
            raise Unloadable(f"the parts of a fused matrix need one scheme, and have {' and '.join(found)}")
        (label,), (kind,), shapes = labels, kinds, list(modules.values())
        if role == "qkv" and layer is not None and spec.attention[layer].keys_as_values:
            shapes.append(shapes[-1])  # vLLM loads the keys' projection twice
        return PlannedMatrix(role, layer, asked, label, scheme_of(label, kind, shapes, role), inputs)

    def _has_one_scale(self, matrix: PlannedMatrix) -> bool:
        """Static inputs come only with stored codes, and a layer's experts are stored alike."""
        weight = self._model.matrix(next(iter(matrix.inputs)), torch.device("cpu"))
        return isinstance(weight, RowFp8) and len(weight.scales.unique()) == 1


def _unit(site: Site) -> tuple[Site, ...]:
    role, layer = site
    return tuple((each, layer) for each in EXPERT_ROLES) if role in EXPERT_ROLES else (site,)


def _site_name(role: str, layer: int | None) -> str:
    return role if layer is None else f"{'experts' if role in EXPERT_ROLES else role} of layer {layer}"
