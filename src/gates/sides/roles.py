"""Whether what a policy names has a place in a model. It needs no weights."""

from collections.abc import Iterator
from typing import NamedTuple

from gates.checkpoint import Model
from gates.common.errors import InputError
from gates.formats.registry import AS_STORED
from gates.settings.policy import EXPERT_ROLES, ROUTED_ROLES, Policy, RoleFormats

_FOLLOWERS = {dense: role for role, dense in EXPERT_ROLES.items()}


class _Named(NamedTuple):
    setting: str
    role: str
    layer: int | None
    """None stands for all."""
    format: str


def require_roles(policy: Policy, key: str, model: Model) -> None:
    """`key` is `policy` or `baseline`, so that messages name a real override."""
    policy.validate_layers(key, model.layer_count)
    sites = model.sites
    asked = {site: model.quant_config.format_of(policy, *site) for site in sites}
    for named in _named(policy, key):
        there = [site for site in sites if named.layer in (None, site[1])]
        roles = dict.fromkeys(role for role, _ in there)
        if named.role in roles:
            continue
        if _FOLLOWERS.get(named.role) not in roles:
            where = "" if named.layer is None else f" in layer {named.layer}"
            raise InputError(
                f"{named.setting}={named.format} would change nothing: no weight of {model.name} has the "
                f"role {named.role}{where}. Remove it. The roles there: {', '.join(roles) or 'none'}."
            )
        # A policy for all roles may pass over the experts, but no verdict may name a format that never ran.
        reach = there if named.layer is None else [(_FOLLOWERS[named.role], named.layer)]
        meant = any(policy.format_of(named.role, layer) == named.format for _, layer in there)
        if meant and all(asked[site] != named.format for site in reach):
            raise InputError(_passed_over(named, policy, model))


def kept_experts_note(policy: Policy, key: str, model: Model) -> str | None:
    """For experts that would follow the policy's dense roles, were they not stored quantized."""
    kept = dict.fromkeys(
        f"{key}.weights.{role}"
        for role, layer in model.sites
        if model.quant_config.format_of(policy, role, layer) != policy.format_of(role, layer)
    )
    if not kept:
        return None
    return f"The experts of {model.name} stay quantized as it stores them, unless {' or '.join(kept)} is set."


def _named(policy: Policy, key: str) -> Iterator[_Named]:
    """A dense role in `bf16` asks for nothing."""
    unset = vars(RoleFormats())
    for role, name in vars(policy.weights).items():
        if name != unset[role]:
            yield _Named(f"{key}.weights.{role}", role, None, name)
    for layer, formats in policy.layers.items():
        for role, name in formats.items():
            if name != AS_STORED or role in ROUTED_ROLES:
                yield _Named(f"{key}.layers.{layer}.{role}", role, layer, name)


def _passed_over(named: _Named, policy: Policy, model: Model) -> str:
    role = _FOLLOWERS[named.role]
    setting = named.setting.removesuffix(named.role) + role
    mlps = "The MLPs" if named.layer is None else f"The MLPs in layer {named.layer}"
    start = f"{named.setting}={named.format} would change nothing. {mlps} of {model.name} are all experts"
    sites = [site for site in model.sites if site[0] == role and named.layer in (None, site[1])]
    if any(policy.format_of(*site) == named.format for site in sites):
        return (
            f"{start}, and it stores them quantized, so they stay as they are. To quantize them again, set "
            f"{setting}={named.format}."
        )
    return f"{start}, to which the policy gives another format. Set {setting}={named.format}, or remove it."
