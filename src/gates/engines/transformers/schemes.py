"""The scheme by which each of a transformers model's weights has its input rounded."""

from collections import defaultdict

from gates.common.errors import InputError
from gates.engines.rounding import Rounding
from gates.engines.transformers.base import TransformersModel
from gates.engines.transformers.names import EXPERT
from gates.engines.transformers.stored import NO_ROLE
from gates.formats.inputs import InputScheme
from gates.settings.policy import Policy


def input_schemes(model: TransformersModel, policy: Policy, phase: str) -> dict[str, list[InputScheme]]:
    """By the weight's name: one for all of it, or one for each expert."""
    rounding, modules = Rounding(policy, model.quant_config), defaultdict(list)
    for module, weight in model.stored_weights.items():
        modules[weight].append(module)
    schemes = {}
    for matrix in model.roles.matrices:
        by_expert: dict[int, InputScheme] = {}
        for module in modules[matrix.name] or [matrix.name]:
            scheme = rounding.inputs(module, matrix.role, matrix.layer, phase)
            expert = int(found[1]) if (found := EXPERT.search(module)) else 0
            if by_expert.setdefault(expert, scheme) != scheme:
                raise InputError(
                    f"{module} in {model.name} has its input rounded otherwise than the rest of its fused "
                    "matrix. Export it with one scheme for all parts."
                )
        schemes[matrix.name] = [by_expert[expert] for expert in sorted(by_expert)]
    # No policy changes a matrix without a role, so it keeps the declared scheme unless all are switched off.
    as_stored = Rounding(Policy(activations=policy.activations), model.quantized_without_role)
    for module in model.quantized_without_role.matrices:
        schemes[model.stored_weights[module]] = [as_stored.inputs(module, *NO_ROLE, phase)]
    return schemes
