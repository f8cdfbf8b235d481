"""A quantization policy: the format of each matrix, of the activations and of the KV cache."""

from dataclasses import dataclass, field

from gates.common.errors import InputError, require_one_of

ROLES = ("qkv", "attn_out", "gate_up", "down")
"""Those of a dense layer."""
EXPERT_ROLES = {"expert_gate_up": "gate_up", "expert_down": "down"}
"""Each with the role that it follows where a policy does not name it."""
ROUTED_ROLES = ("router", *EXPERT_ROLES)
ACTIVATIONS = ("stored", "bf16", "fp8_token", "fp8_group", "int8_token", "nvfp4")
KV_CACHES = ("stored", "bf16", "fp8")


@dataclass
class RoleFormats:
    """The format of each role, in every layer that `Policy.layers` does not except."""

    qkv: str = "bf16"
    attn_out: str = "bf16"
    gate_up: str = "bf16"
    down: str = "bf16"
    expert_gate_up: str | None = None
    expert_down: str | None = None
    router: str = "bf16"


@dataclass
class Policy:
    name: str = "bf16"
    """The label in reports."""
    weights: RoleFormats = field(default_factory=RoleFormats)
    """The format of each role, as in `policy.weights.down=int8`."""
    layers: dict[int, dict[str, str]] = field(default_factory=dict)
    """Exceptions by layer, as in `policy.layers.3.down=bf16`."""
    head: str = "bf16"
    """The output head's format. A tied embedding is never changed by it."""
    kernels: str = "invariant"
    """`invariant` for the built-in batch-invariant kernels, or `vendor` for torch's own."""
    prefill: str = "same"
    """`bf16` keeps the checkpoint's weights for prefill, so that only decode is quantized."""
    activations: str = "stored"
    """How inputs are rounded: `stored` as the checkpoint declares, `bf16`, `fp8_token`, `fp8_group`,
    `int8_token` or `nvfp4`."""
    kv_cache: str = "stored"
    """The KV cache's type: `stored` as the checkpoint declares, `bf16` or `fp8`."""
    for_export: bool = False
    """Choose scales that vLLM loads unchanged. `export.path` turns it on."""

    def format_of(self, role: str, layer: int | None, stored_quantized: bool = False) -> str:
        """Experts that are not named follow the dense roles, unless the checkpoint stores them quantized."""
        if layer is None:
            return self.head
        named = self.layers.get(layer, {}).get(role, getattr(self.weights, role))
        if named is not None:
            return named
        return "bf16" if stored_quantized else self.format_of(EXPERT_ROLES[role], layer)

    def validate(self, side: str) -> None:
        """`side` is the config key, `policy` or `baseline`, so that messages name a real override."""
        roles = ROLES + ROUTED_ROLES
        for layer, formats in self.layers.items():
            for role in formats:
                if role not in roles:
                    raise InputError(
                        f"{side}.layers.{layer} names the role '{role}'. Choose from: {', '.join(roles)}."
                    )
        require_one_of(f"{side}.kernels", self.kernels, ("invariant", "vendor"))
        require_one_of(f"{side}.prefill", self.prefill, ("same", "bf16"))
        require_one_of(f"{side}.activations", self.activations, ACTIVATIONS)
        require_one_of(f"{side}.kv_cache", self.kv_cache, KV_CACHES)

    def validate_layers(self, side: str, layer_count: int) -> None:
        for layer in self.layers:
            if not 0 <= layer < layer_count:
                raise InputError(
                    f"{side}.layers names layer {layer}, but the model has layers 0 to {layer_count - 1}. "
                    "Remove that entry, or use the model that the policy was written for."
                )
