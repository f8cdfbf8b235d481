"""The keys of a config.json -> a `ModelSpec`. transformers supplies the defaults and the rope tables."""

import copy
import math
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from gates.checkpoint.families import FAMILIES
from gates.checkpoint.files import first_line
from gates.checkpoint.spec import EMBEDDING, FINAL_NORM, HEAD, Attention, ModelSpec, Rope
from gates.common.errors import InputError

ROPE_TYPES = ("default", "linear", "llama3")
OTHER_ENGINE = "Run it with model.engine=transformers."
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)


def describe(keys: dict[str, Any], source: str) -> tuple[ModelSpec, int]:
    """The architecture and the context length. Refuses whatever the decoder would compute wrongly."""
    if str(keys.get("model_type")) not in FAMILIES:
        raise InputError(
            f"{source} has model_type={keys.get('model_type')}, and the gates engine runs only "
            f"{', '.join(FAMILIES)}. {OTHER_ENGINE}"
        )
    if setting := unsupported(keys):
        raise InputError(f"{source} has {setting}, which the gates engine does not run. {OTHER_ENGINE}")
    try:
        config = _parse(keys)
        return _spec(config), config.max_position_embeddings
    except Exception as error:  # transformers' validation raises types of many kinds.
        raise InputError(f"The config of {source} is not valid ({first_line(error)}). Repair it.") from error


def unsupported(keys: dict[str, Any]) -> str | None:
    """The first setting that the project's own decoder does not run."""
    if str(keys.get("model_type")) not in FAMILIES:
        return f"model_type={keys.get('model_type')}"
    rope = keys.get("rope_scaling") or keys.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        return f"rope_parameters={rope}"
    if (rope_type := rope.get("rope_type", rope.get("type", "default"))) not in ROPE_TYPES:
        return f"rope_type={rope_type}"
    accepted: dict[str, tuple[object, ...]] = {
        "hidden_act": ("silu", "swish"),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
        "is_causal": (True,),
    }
    for key, values in accepted.items():
        if (value := rope.get(key, keys.get(key))) is not None and value not in values:
            return f"{key}={value}"
    if keys.get("layer_types") and FAMILIES[keys["model_type"]].windows != "layer_types":
        return f"layer_types in a {keys['model_type']} model"
    return None


def _parse(keys: dict[str, Any]) -> PreTrainedConfig:
    for key in (*_SIZES, "head_dim"):
        if keys.get(key) is not None and not (type(keys[key]) is int and keys[key] > 0):
            raise ValueError(f"{key}={keys[key]!r} is not a positive whole number")
    plain = {key: value for key, value in keys.items() if key != "quantization_config"}
    return CONFIG_MAPPING[keys["model_type"]].from_dict(copy.deepcopy(plain))


def _spec(config: PreTrainedConfig) -> ModelSpec:
    family = FAMILIES[config.model_type]
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if heads % kv_heads:
        raise ValueError(f"num_attention_heads={heads} is no multiple of num_key_value_heads={kv_heads}")
    if head_dim % 2:
        raise ValueError(f"head_dim={head_dim} is odd")
    if not 0 <= config.rms_norm_eps < math.inf:
        raise ValueError(f"rms_norm_eps={config.rms_norm_eps} is negative or not finite")
    rope = Rope(_rope_frequencies(config))
    return ModelSpec(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=heads,
        norm_eps=config.rms_norm_eps,
        attention=tuple(
            Attention(kv_heads, head_dim, rope, head_dim**-0.5, each) for each in _windows(config)
        ),
        tied_head=config.tie_word_embeddings,
        biased_roles=frozenset(r for r, key in family.biases.items() if key is True or getattr(config, key)),
        qk_norm=family.qk_norm,
    )


def _rope_frequencies(config: Any) -> tuple[float, ...]:
    if config.rope_parameters["rope_type"] == "default":
        # Linear scaling by 1 is plain rope. The plain function lives with the models, which import slowly.
        config = copy.deepcopy(config)
        config.rope_parameters.update(rope_type="linear", factor=1.0)
    frequencies, _ = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config, "cpu")
    if not (frequencies.isfinite() & (frequencies > 0)).all():
        raise ValueError("rope_theta and the rope's factors must be positive")
    return tuple(frequencies.tolist())


def _windows(config: PreTrainedConfig) -> tuple[int | None, ...]:
    layers, windows = config.num_hidden_layers, FAMILIES[config.model_type].windows
    if windows is None or (windows == "all_layers" and config.sliding_window is None):
        return (None,) * layers
    kinds = ["sliding_attention"] * layers if windows == "all_layers" else config.layer_types
    window = config.sliding_window
    if "sliding_attention" in kinds and (window is None or window < 1):
        raise ValueError(f"a layer has sliding attention, but the window is {window}")
    if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
        raise ValueError(f"layer_types holds {unknown.pop()}")
    # A window as long as the context never cuts anything off.
    cuts = window is not None and window < config.max_position_embeddings
    return tuple(window if cuts and kind == "sliding_attention" else None for kind in kinds)


def matrix_shapes(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    """Module -> [out, in]. A tied head is not listed."""
    shapes = {EMBEDDING: (spec.vocab_size, spec.hidden_size)}
    for site in spec.sites():
        shapes |= spec.modules(*site)
    return shapes if spec.tied_head else shapes | {HEAD: shapes[EMBEDDING]}


def vector_sizes(spec: ModelSpec) -> dict[str, int]:
    """Tensor -> length, for the norms' weights and the biases."""
    sizes = {f"{FINAL_NORM}.weight": spec.hidden_size}
    for layer in range(spec.layers):
        sizes |= dict(spec.vectors(layer).values())
        for role in sorted(spec.biased_roles):
            sizes |= {f"{module}.bias": rows for module, (rows, _) in spec.modules(role, layer).items()}
    return sizes
