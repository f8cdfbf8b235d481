"""Granite: Llama with factors on the embedding, the scores, the residual's updates and the logits."""

from gates.checkpoint.family import ATTENTION_BIASES, MLP_BIASES, Family

FAMILY = Family(
    biases=ATTENTION_BIASES | MLP_BIASES,
    spec=lambda config: {
        "embedding_scale": float(config.embedding_multiplier),
        "update_scale": float(config.residual_multiplier),
        "logit_scale": 1 / config.logits_scaling,
    },
    attention=lambda config, layer: {"scale": float(config.attention_multiplier)},
)
