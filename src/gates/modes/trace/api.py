"""The aligner for Python callers. `gates` exports these names."""

import dataclasses
from collections.abc import Sequence
from os import PathLike
from typing import Any

from gates.common.errors import require_one_of
from gates.engines.devices import resolve_device
from gates.engines.registry import open_model
from gates.formats.registry import require_policy_formats
from gates.modes.trace.sides import Traceable, script_of, side_of_engine
from gates.modes.trace.tracing import trace_sides
from gates.results.trace import Trace
from gates.settings.model import ModelSettings
from gates.settings.policy import ROLES, ROUTED_ROLES, RoleFormats
from gates.settings.side import SideSettings
from gates.settings.trace import LIMIT_NAMES, TraceSettings
from gates.sides.roles import require_roles
from gates.sides.side import Side

_OPTIONS = ("position", "limits", *LIMIT_NAMES, "keep_going", "isolate")
_POLICY_KEYS = ("name", "weights", "layers", "head", "kernels", "prefill", "activations", "kv_cache")


def align(reference: Traceable, candidate: Traceable, tokens: Sequence[int], **options: Any) -> Trace:
    """Trace two sides on these token ids. `options` are the `trace.` settings that apply to raw ids.

    Returns what result.json holds under `trace`.
    """
    for name in options:
        require_one_of("option", name, _OPTIONS)
    ids = [int(token) for token in tokens]
    settings = TraceSettings(tokens=ids, **options)
    settings.validate()
    models = [side.model for side in (reference, candidate) if side.model is not None]
    return trace_sides(reference, candidate, script_of(ids, settings.position, *models), settings)


def engine_side(
    model: str | PathLike[str], *, engine: str = "auto", device: str = "auto", **policy: Any
) -> Traceable:
    """A side from a hub id, a folder or a GGUF file. `policy` takes the keys of a policy file."""
    for key in policy:
        require_one_of("policy key", key, _POLICY_KEYS)
    weights = policy.pop("weights", {})
    for role in weights:
        require_one_of("role", role, ROLES + ROUTED_ROLES)
    chosen = dataclasses.replace(SideSettings(weights=RoleFormats(**weights)), **policy)
    chosen.validate("policy")
    require_policy_formats(chosen, "policy")
    resolved = resolve_device(str(device))
    engine, backend, opened = open_model(ModelSettings(path=str(model), engine=engine))
    chosen.name = policy.get("name", f"{engine} engine")
    require_roles(chosen, "policy", opened)
    side = Side(chosen.name, "policy", chosen, opened, resolved, backend)
    return side_of_engine(side.engine(), chosen.name, opened)
