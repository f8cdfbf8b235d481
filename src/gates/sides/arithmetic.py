"""The one description of what a side computes.

The control label, coverage, the cache's key and stored tokens all go by it. A field that `SideSettings` gains
counts in each of them, unless it is listed here.
"""

from dataclasses import asdict, astuple, dataclass, field

from gates.checkpoint import Model
from gates.checkpoint.quant_config import QuantConfig
from gates.checkpoint.spec import Site
from gates.common.hashing import digest
from gates.engines.rounding import Rounding
from gates.formats.fp8_cache import Fp8Cache
from gates.formats.inputs import UNROUNDED, InputScheme
from gates.formats.registry import AS_STORED, source_digest
from gates.settings.policy import EXPERT_ROLES, ROLES
from gates.settings.side import SideSettings

Use = tuple[str, int | None, str]
"""A matrix in one phase: (role, layer, phase). The head's layer is None."""

# A label, and where the weights come from and go to.
_NO_ARITHMETIC = ("name", "checkpoint", "device")
_IN_FORMATS = ("weights", "layers", "head", "prefill")
# These count by what they come to on the checkpoint, and not by their names.
_RESOLVED = ("activations", "kv_cache")
# Stored tokens are kept to judge other code by, so they hold across these.
_IMPLEMENTATION = ("backend", "kernels")


@dataclass(frozen=True)
class Arithmetic:
    weights: str
    """The checkpoint's fingerprint."""
    formats: dict[Use, str]
    options: dict[str, object]
    """What applies to every matrix: the backend, and the policy's other fields where they are set."""
    inputs: dict[Use, list[InputScheme]]
    """Those of each module, for the matrices of which some input is rounded."""
    caches: dict[int, Fp8Cache]
    """By layer. Empty for a bf16 cache."""
    rescaled: list[str]
    """The modules whose weights are rounded again to a fused matrix's scale."""
    by_dense_role: dict[Use, str] = field(compare=False)
    """`formats` in the form that `definition` hashes. Tokens files hold that hash, so it must not change."""

    @property
    def kv_cache(self) -> str:
        return "fp8" if self.caches else "bf16"

    @property
    def sources(self) -> dict[str, str]:
        """A hash of the source of each format that is the user's own."""
        return {name: source for name in set(self.formats.values()) if (source := source_digest(name))}

    def key(self) -> str:
        """A hash of all of it."""
        return digest([self.weights, self.definition(), self.options, self.sources])

    def definition(self) -> str:
        """A hash of what is asked for, whichever code computes it. Files of tokens hold it."""
        formats = [
            f"{role} {layer} {phase} {name}" for (role, layer, phase), name in self.by_dense_role.items()
        ]
        options = [f"{name}={value}" for name, value in self.options.items() if name not in _IMPLEMENTATION]
        rounding = [f"{place} {list(map(astuple, schemes))}" for place, schemes in self.inputs.items()]
        rounding += [f"cache {layer} {astuple(cache)}" for layer, cache in self.caches.items()]
        return digest(sorted(formats + options + rounding + self.rescaled))


def arithmetic_of(policy: SideSettings, model: Model, backend: str) -> Arithmetic:
    quant_config = QuantConfig() if policy.remote else model.quant_config
    matrices = {site: quant_config.format_of(policy, *site) for site in [*model.sites, ("head", None)]}
    formats = _by_phase(matrices, policy)
    defaults = asdict(type(policy)())
    options = {
        name: value
        for name, value in asdict(policy).items()
        if name not in _NO_ARITHMETIC + _IN_FORMATS + _RESOLVED and value != defaults[name]
    }
    if policy.remote:  # how it is asked changes nothing of what it computes
        options = {"server": [policy.server.url, policy.server.model], "recording": policy.recording}
    if policy.scores is not None:
        options = {"scores": policy.scores}
    rounding = Rounding(policy, quant_config)
    schemes = {place: rounding.site_inputs(*place) for place in formats}
    return Arithmetic(
        model.fingerprint(),
        formats,
        options | {"backend": backend},
        {place: found for place, found in schemes.items() if set(found) != {UNROUNDED}},
        {layer: cache for layer in range(model.layer_count) if (cache := rounding.cache(layer))},
        [module for module, matrix in quant_config.matrices.items() if matrix.fused_scale],
        _by_phase(_as_dense(matrices, policy, model.layer_count), policy),
    )


def _by_phase(matrices: dict[Site, str], policy: SideSettings) -> dict[Use, str]:
    formats: dict[Use, str] = {}
    for (role, layer), name in matrices.items():
        formats[role, layer, "prefill"] = AS_STORED if policy.prefill == "bf16" else name
        formats[role, layer, "decode"] = name
    return formats


def _as_dense(matrices: dict[Site, str], policy: SideSettings, layers: int) -> dict[Site, str]:
    """Every layer has the four dense roles, and another only where those do not imply its format."""
    spelled: dict[Site, str] = {
        (role, layer): policy.format_of(role, layer) for layer in range(layers) for role in ROLES
    }
    for (role, layer), name in matrices.items():
        dense = EXPERT_ROLES.get(role, role), layer
        if dense not in matrices:
            spelled[dense] = name
        elif name != spelled.get(dense, AS_STORED if role == "router" else None):
            spelled[role, layer] = name
    return spelled
