"""The keys of a config.json -> a `ModelSpec`. transformers supplies the defaults."""

import copy
import math
from dataclasses import replace
from functools import cache
from typing import Any

from torch import Tensor

from gates.checkpoint.families import FAMILIES, WRAPPERS
from gates.checkpoint.family import Family
from gates.checkpoint.files import first_line
from gates.checkpoint.gguf.architecture import Accepted
from gates.checkpoint.spec import EMBEDDING, FINAL_NORM, HEAD, Attention, ModelSpec, Rope
from gates.common.errors import InputError

OTHER_ENGINE = "Run it with model.engine=transformers."
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "decoder_sparse_step"),
    *("global_head_dim", "num_global_key_value_heads", "query_pre_attn_scalar"),
)
_ACCEPTED: Accepted = {
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    # vLLM heeds these, and transformers does not.
    "short_mscale": (),
    "long_mscale": (),
    "llama_4_scaling": (),
    "llama_4_scaling_beta": (0,),
}


class UnsupportedModel(InputError):
    """The gates engine does not run the model's family or one of its settings. transformers may."""


def describe(keys: dict[str, Any], source: str) -> tuple[ModelSpec, int]:
    """The architecture and the context length. Refuses whatever the decoder would compute wrongly."""
    text = text_keys(keys)
    if str(text.get("model_type")) not in FAMILIES:
        raise UnsupportedModel(
            f"{source} has model_type={text.get('model_type')}, and the gates engine runs only "
            f"{', '.join(sorted([*FAMILIES, *WRAPPERS]))}. {OTHER_ENGINE}"
        )
    if setting := unsupported(keys):
        raise UnsupportedModel(f"{source} has {setting}, which the gates engine does not run. {OTHER_ENGINE}")
    try:
        config = _parse(text)
        return _checked(_spec(config)), config.max_position_embeddings
    except Exception as error:  # transformers' validation raises types of many kinds.
        raise InputError(f"The config of {source} is not valid ({first_line(error)}). Repair it.") from error


def is_wrapper(keys: dict[str, Any]) -> bool:
    return str(keys.get("model_type")) in WRAPPERS and isinstance(keys.get("text_config"), dict)


def text_keys(keys: dict[str, Any]) -> dict[str, Any]:
    """The text decoder's config. A multimodal wrapper decides whether the head is tied."""
    if not is_wrapper(keys):
        return keys
    tie = {key: keys[key] for key in ("tie_word_embeddings",) if keys.get(key) is not None}
    return {"model_type": WRAPPERS[keys["model_type"]]} | keys["text_config"] | tie


def unsupported(keys: dict[str, Any]) -> str | None:
    """The first setting that the project's own decoder does not run."""
    text = text_keys(keys)
    if (family := FAMILIES.get(str(text.get("model_type")))) is None:
        return f"model_type={text.get('model_type')}"
    accepted = {**_ACCEPTED, **family.accepted, **(family.accepted_wrapped if is_wrapper(keys) else {})}
    defaults = {key: getattr(_config_class(text), key, None) for key in accepted}
    given = text.get("rope_scaling") or text.get("rope_parameters") or {}
    by_kind = isinstance(given, dict) and any(isinstance(value, dict) for value in given.values())
    for rope in given.values() if by_kind and family.rope_by_kind else [given]:
        if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
            return f"rope_parameters={given}"
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind not in (*ROPE_TYPES, *family.rope_aliases):
            return f"rope_type={kind}"
        partial = family.partial_rope or kind == "proportional"
        for key, values in (accepted | ({} if partial else {"partial_rotary_factor": (1,)})).items():
            if (value := rope.get(key, text.get(key, defaults.get(key)))) is not None and value not in values:
                return f"{key}={value}"
    if text.get("layer_types") and family.windows != "layer_types":
        return f"layer_types in a {text['model_type']} model"
    layers = text.get("per_layer_config") or {}
    for own in layers.values() if isinstance(layers, dict) else ():
        if isinstance(own, dict) and (others := own.keys() - family.per_layer):
            return f"{min(others)} in per_layer_config"
    return None


def is_plain_decoder(keys: dict[str, Any]) -> bool:
    """Whether the config is that of a `Family.plain`, with a rope that is one table of frequencies."""
    family = FAMILIES.get(str(keys.get("model_type")))
    if family is None or not family.plain or unsupported(keys):
        return False
    rope = keys.get("rope_scaling") or keys.get("rope_parameters") or {}
    return rope.get("rope_type", rope.get("type", "default")) in ("default", "linear", "llama3")


def _parse(keys: dict[str, Any]) -> Any:
    for key in _SIZES:
        if keys.get(key) is not None and not (type(keys[key]) is int and keys[key] > 0):
            raise ValueError(f"{key}={keys[key]!r} is not a positive whole number")
    plain = {key: value for key, value in keys.items() if key != "quantization_config"}
    return _config_class(keys).from_dict(copy.deepcopy(plain))


def _config_class(keys: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    return CONFIG_MAPPING[keys["model_type"]]


def _spec(config: Any) -> ModelSpec:
    family = FAMILIES[config.model_type]
    return ModelSpec(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        norm_eps=config.rms_norm_eps,
        attention=_attention(config, family),
        tied_head=config.tie_word_embeddings,
        biased_roles=frozenset(r for r, key in family.biases.items() if key is True or getattr(config, key)),
        qk_norm=family.qk_norm,
        **family.spec(config),
    )


def _attention(config: Any, family: Family) -> tuple[Attention, ...]:
    @cache
    def rope(kind: str | None, head_dim: int) -> Rope:
        parameters = config.rope_parameters[kind] if kind else config.rope_parameters
        return _rope(parameters, head_dim, config.max_position_embeddings)

    layers = []
    for layer, window in enumerate(_windows(config, family)):
        own = config.per_layer_config[layer] if family.per_layer else config
        heads, kv_heads = config.num_attention_heads, own.num_key_value_heads
        head_dim = getattr(own, "head_dim", None) or config.hidden_size // heads
        if heads % kv_heads:
            raise ValueError(f"num_attention_heads={heads} is no multiple of num_key_value_heads={kv_heads}")
        if head_dim % 2:
            raise ValueError(f"head_dim={head_dim} is odd")
        kind = config.layer_types[layer] if family.rope_by_kind else None
        usual = Attention(kv_heads, head_dim, rope(kind, head_dim), head_dim**-0.5, window)
        layers.append(replace(usual, **family.attention(config, layer)))
    return tuple(layers)


def _rope(parameters: dict[str, Any], head_dim: int, context: int) -> Rope:
    """transformers computes the frequencies."""
    from transformers import PreTrainedConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if parameters["rope_type"] == "default":
        # Linear scaling by 1 is plain rope. The plain function lives with the models, which import slowly.
        parameters = parameters | {"rope_type": "linear", "factor": 1.0}
    if (kind := parameters["rope_type"]) not in ROPE_TYPES:
        raise ValueError(f"rope_scaling and rope_parameters disagree, and one has rope_type={kind}")
    config: Any = PreTrainedConfig()
    config.rope_parameters, config.max_position_embeddings = dict(parameters), context
    config.head_dim, config.hidden_size, config.num_attention_heads = head_dim, head_dim, 1
    frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, "cpu")
    if kind != "longrope":
        return Rope(_checked_frequencies(frequencies, kind, head_dim), float(gain))
    short = parameters["original_max_position_embeddings"]
    long, _ = ROPE_INIT_FUNCTIONS[kind](config, "cpu", short + 1)
    return Rope(
        _checked_frequencies(frequencies, kind, head_dim),
        float(gain),
        short,
        _checked_frequencies(long, kind, head_dim),
    )


def _checked_frequencies(frequencies: Tensor, kind: str, head_dim: int) -> tuple[float, ...]:
    """Proportional rope leaves its last pairs at rest."""
    positive = frequencies >= 0 if kind == "proportional" else frequencies > 0
    if not (frequencies.isfinite() & positive).all():
        raise ValueError("rope_theta and the rope's factors must be positive")
    if not 0 < 2 * len(frequencies) <= head_dim:
        raise ValueError(f"partial_rotary_factor leaves {2 * len(frequencies)} of a head's {head_dim} values")
    return tuple(frequencies.tolist())


def _windows(config: Any, family: Family) -> tuple[int | None, ...]:
    layers, windows = config.num_hidden_layers, family.windows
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


def _checked(spec: ModelSpec) -> ModelSpec:
    if not 0 <= spec.norm_eps < math.inf:
        raise ValueError(f"rms_norm_eps={spec.norm_eps} is negative or not finite")
    factors = [spec.embedding_scale, spec.update_scale, spec.logit_scale]
    factors += [] if spec.logit_cap is None else [spec.logit_cap]
    factors += [factor for each in spec.attention for factor in (each.scale, each.rope.gain)]
    if not all(0 < factor < math.inf for factor in factors):
        raise ValueError("its multipliers and its soft cap must be positive")
    if mixture := spec.mixture:
        sizes = mixture.experts, mixture.chosen, mixture.inner
        if not all(type(size) is int and size > 0 for size in sizes) or mixture.chosen > mixture.experts:
            raise ValueError(
                f"a token takes {mixture.chosen} of {mixture.experts} experts of size {mixture.inner}"
            )
    return spec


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
