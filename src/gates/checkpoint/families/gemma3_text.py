"""Gemma 3: GELU, a norm on either side of each block, and sliding layers with a rope of their own."""

from gates.checkpoint.family import ATTENTION_BIASES, Family

FAMILY = Family(
    biases=ATTENTION_BIASES,
    windows="layer_types",
    qk_norm=True,
    rope_by_kind=True,
    spec=lambda config: {
        "output_norms": True,
        "norm_offset": 1.0,
        "activation": "gelu_tanh",
        "embedding_scale": config.hidden_size**0.5,
        "logit_cap": config.final_logit_softcapping,
    },
    attention=lambda config, layer: {"scale": config.query_pre_attn_scalar**-0.5},
    accepted={
        "hidden_act": ("gelu_pytorch_tanh",),
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
        "attn_logit_softcapping": (),
        "use_bidirectional_attention": (False,),
    },
    wrapper="gemma3",
    # vLLM applies this cap in a wrapper, and transformers does not.
    accepted_wrapped={"final_logit_softcapping": ()},
)
