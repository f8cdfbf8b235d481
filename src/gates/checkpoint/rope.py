"""A config's rope parameters -> a `Rope`. transformers computes the tables."""

from typing import Any

from torch import Tensor

from gates.checkpoint.spec import Rope

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


def rope_of(parameters: dict[str, Any], head_dim: int, context: int) -> Rope:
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
        return Rope(_checked(frequencies, kind, head_dim), float(gain))
    short = parameters["original_max_position_embeddings"]
    long, _ = ROPE_INIT_FUNCTIONS[kind](config, "cpu", short + 1)
    return Rope(_checked(frequencies, kind, head_dim), float(gain), short, _checked(long, kind, head_dim))


def _checked(frequencies: Tensor, kind: str, head_dim: int) -> tuple[float, ...]:
    """Proportional rope leaves its last pairs at rest."""
    positive = frequencies >= 0 if kind == "proportional" else frequencies > 0
    if not (frequencies.isfinite() & positive).all():
        raise ValueError("rope_theta and the rope's factors must be positive")
    if not 0 < 2 * len(frequencies) <= head_dim:
        raise ValueError(f"partial_rotary_factor leaves {2 * len(frequencies)} of a head's {head_dim} values")
    return tuple(frequencies.tolist())
