"""How one side of a comparison stores and multiplies its weights."""

from dataclasses import dataclass, field

from gates.common.errors import InputError, require_one_of
from gates.settings.server import ServerSettings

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
    layers: dict[int, dict[str, str]] = field(default_factory=dict)
    """Exceptions to `weights`: layer index -> role -> format."""
    head: str = "bf16"
    """The output head's format. A tied embedding is never changed by it."""
    kernels: str = "invariant"
    """`invariant` for the project's kernels, `vendor` for torch's own matrix product."""
    prefill: str = "same"
    """`bf16` keeps the checkpoint's weights for prefill, so that only decode is quantized."""
    checkpoint: str | None = None
    """Another checkpoint of the same model to take this side's weights from."""
    device: str | None = None
    """This side's device, where it is not the run's."""
    server: ServerSettings = field(default_factory=ServerSettings)
    """With a URL, this side is a running server."""
    recording: str | None = None
    """A file of `server.record`, as this side."""
    activations: str = "stored"
    """How a matrix's input is rounded: as the checkpoint declares, or one scheme for all lossy matrices."""
    kv_cache: str = "stored"
    """The cache's type: as the checkpoint declares, `bf16` or `fp8`."""
    for_export: bool = False
    """Scales are chosen so that a checkpoint can hand them to vLLM unchanged. `export.path` turns it on."""

    @property
    def remote(self) -> bool:
        """Its weights are not ours to load."""
        return self.server.url is not None or self.recording is not None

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
        self.server.validate(f"{side}.server")
        if self.remote:
            self._validate_remote(side)
        require_one_of(f"{side}.kernels", self.kernels, ("invariant", "vendor"))
        require_one_of(f"{side}.prefill", self.prefill, ("same", "bf16"))
        require_one_of(f"{side}.activations", self.activations, ACTIVATIONS)
        require_one_of(f"{side}.kv_cache", self.kv_cache, KV_CACHES)

    def _validate_remote(self, side: str) -> None:
        if self.server.url is not None and self.recording is not None:
            raise InputError(f"{side} has both server.url and recording. Remove one of the two.")
        plain = Policy(self.name, server=self.server, recording=self.recording)
        if changed := [name for name, value in vars(self).items() if value != getattr(plain, name)]:
            raise InputError(
                f"{side}.{changed[0]} cannot apply to a server, which runs as it was started. "
                "Remove it, and set that on the server."
            )

    def validate_layers(self, side: str, layer_count: int) -> None:
        for layer in self.layers:
            if not 0 <= layer < layer_count:
                raise InputError(
                    f"{side}.layers names layer {layer}, but the model has layers 0 to {layer_count - 1}. "
                    "Remove that entry, or use the model that the policy was written for."
                )
