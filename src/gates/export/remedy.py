"""A policy that vLLM could not load -> the overrides that give the nearest one that it can."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

from gates.checkpoint.quant_config import QuantConfig
from gates.checkpoint.spec import Site
from gates.formats.registry import AS_STORED, HEAD_ONLY, head_matrices, is_lossless
from gates.settings.policy import EXPERT_ROLES, ROLES, ROUTED_ROLES, Policy

Formats = dict[Site, str]
Loads = Callable[[Formats, str], bool]
"""Whether vLLM loads one unit in these formats, with this `activations`."""

_FOUR_BITS = ("fp8_int4", "nvfp4", "mxfp4", "int4")
# Some experts have no product with bf16 inputs.
_OTHER_INPUTS = ("bf16", "fp8_token", "fp8_group", "int8_token")


def nearest_overrides(
    policy: Policy, quant_config: QuantConfig, units: Sequence[Formats], loads: Loads
) -> list[str] | None:
    """None where some unit fits no format. The weights' formats matter more than the inputs' scheme."""
    found = {
        activations: formats
        for activations in dict.fromkeys([policy.activations, *_OTHER_INPUTS])
        if (formats := _nearest(units, activations, loads))
    }
    if not found:
        return None
    activations = max(
        found, key=lambda each: sum(found[each][site] in _asked(unit) for unit in units for site in unit)
    )
    inputs = [f"policy.activations={activations}"] * (activations != policy.activations)
    return inputs + _overrides(copy.deepcopy(policy), quant_config, found[activations])


def _nearest(units: Sequence[Formats], activations: str, loads: Loads) -> Formats | None:
    formats: Formats = {}
    for unit in units:
        names = [*_asked(unit), *_alternatives(_asked(unit)[0])]
        choices = [unit, *(dict.fromkeys(unit, name) for name in names)]
        if not (choice := next((each for each in choices if loads(each, activations)), None)):
            return None
        formats |= choice
    return formats


def _asked(unit: Formats) -> list[str]:
    """Where only one of the experts' roles is quantized, the other is to join it."""
    return [name for name in unit.values() if name != AS_STORED] or [AS_STORED]


def _alternatives(asked: str) -> list[str]:
    if is_lossless(asked) or (asked in HEAD_ONLY and AS_STORED in head_matrices(asked)):
        return [AS_STORED, "int8", "row_fp8"]
    return ["int4", "nvfp4"] * (asked in _FOUR_BITS) + ["row_fp8", "int8", AS_STORED]


def _overrides(policy: Policy, quant_config: QuantConfig, formats: Formats) -> list[str]:
    """The fewest overrides that give `formats`. Applies each to `policy`, as experts follow dense roles."""
    by_role, single = [], []
    # In a layer without a dense MLP, a dense role that its experts left behind would be refused.
    followed = {
        (EXPERT_ROLES[role], layer): name
        for (role, layer), name in formats.items()
        if role in EXPERT_ROLES and layer is not None and _follows(policy, quant_config, role, layer)
    }
    formats = followed | formats
    for role in ROLES + ROUTED_ROLES:
        wanted = {
            layer: name for (each, layer), name in formats.items() if each == role and layer is not None
        }
        ruled = {layer: name for layer, name in wanted.items() if role not in policy.layers.get(layer, {})}
        changed = [
            name for layer, name in ruled.items() if name != quant_config.format_of(policy, role, layer)
        ]
        if changed and len(set(ruled.values())) == 1:
            setattr(policy.weights, role, changed[0])
            by_role.append(f"policy.weights.{role}={changed[0]}")
        for layer, name in wanted.items():
            if name != quant_config.format_of(policy, role, layer):
                policy.layers.setdefault(layer, {})[role] = name
                single.append(f"policy.layers.{layer}.{role}={name}")
    head = formats["head", None]
    return [*by_role, *single, *[f"policy.head={head}"] * (head != policy.head)]


def _follows(policy: Policy, quant_config: QuantConfig, role: str, layer: int) -> bool:
    probe = replace(policy, layers={layer: policy.layers.get(layer, {}) | {EXPERT_ROLES[role]: "probe"}})
    return quant_config.format_of(probe, role, layer) == "probe"
