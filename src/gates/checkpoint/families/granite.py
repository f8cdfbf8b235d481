"""Granite: Llama with factors on the embedding, the scores, the residual's updates and the logits."""

from gates.checkpoint.family import ATTENTION_BIASES, MLP_BIASES, Family
from gates.checkpoint.gguf.architecture import Config, GgufArchitecture, Hyperparameters


def _from_gguf(params: Hyperparameters, common: Config) -> Config:
    params.require({"rope.scaling.finetuned": (True,)})  # For Granite, false switches the rope off.
    return {
        "attention_multiplier": params.positive("attention.scale", common["head_dim"] ** -0.5),
        "embedding_multiplier": params.positive("embedding_scale", 1.0),
        "residual_multiplier": params.positive("residual_scale", 1.0),
        "logits_scaling": params.positive("logit_scale"),
    }


FAMILY = Family(
    biases=ATTENTION_BIASES | MLP_BIASES,
    spec=lambda config: {
        "embedding_scale": float(config.embedding_multiplier),
        "update_scale": float(config.residual_multiplier),
        "logit_scale": 1 / config.logits_scaling,
    },
    attention=lambda config, layer: {"scale": float(config.attention_multiplier)},
    config=lambda spec, context: {
        "embedding_multiplier": spec.embedding_scale,
        "residual_multiplier": spec.update_scale,
        "attention_multiplier": spec.attention[0].scale,
        "logits_scaling": 1 / spec.logit_scale,
    },
    gguf=GgufArchitecture(
        ("granite", "granitemoe"),
        _from_gguf,
        reads=("attention.scale",),
        neighbours=True,
        ignores_mlp_scales=True,
    ),
)
