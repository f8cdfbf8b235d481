"""Tiny checkpoints, written by transformers, whose outputs change when any detail is computed wrongly."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from gates.checkpoint import open_checkpoint
from gates.settings.model import ModelSettings

BOS, EOS = 1, 2
SPECIAL_TOKENS = ["<|pad|>", "<|begin|>", "<|end|>", "<|turn|>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
MERGES = [("Ġ", letter) for letter in "tasowcbfm"] + [
    tuple(pair) for pair in ("he", "in", "er", "an", "re", "on", "at", "en", "es", "or", "is", "it", "ou")
]

# No size is a multiple of 128, and the vocabulary is odd and larger than the tokenizer's.
DEFAULTS = {
    "vocab_size": 301,
    "hidden_size": 192,
    "intermediate_size": 224,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-3,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}

# With an original context of 32, short prompts reach all three of llama3's bands.
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 32}
_LINEAR = {"rope_type": "linear", "rope_theta": 2000.0, "factor": 4.0}

# Name -> the arguments of `write_checkpoint`.
PLAIN_VARIANTS = {
    "llama": {},
    "llama_tied": {"tie_word_embeddings": True},
    "llama_llama3_rope": {"rope_parameters": _LLAMA3},
    "llama_llama3_rope_old_keys": {"rope_parameters": _LLAMA3, "old_keys": True},
    "llama_linear_rope": {"rope_parameters": _LINEAR},
    "llama_linear_rope_old_keys": {"rope_parameters": _LINEAR, "old_keys": True},
    "llama_biases": {"attention_bias": True, "mlp_bias": True},
    "llama_odd_sizes": {"hidden_size": 150, "intermediate_size": 203, "num_attention_heads": 5}
    | {"num_key_value_heads": 5},
    "qwen2": {"family": "qwen2"},
    "qwen2_window_off": {"family": "qwen2", "sliding_window": 8, "max_window_layers": 0, "old_keys": True},
    "qwen2_window_on": {"family": "qwen2", "sliding_window": 8, "max_window_layers": 1}
    | {"use_sliding_window": True},
    "qwen3": {"family": "qwen3", "head_dim": 48},
    "mistral": {"family": "mistral", "sliding_window": 8},
}

_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75, "factor": 4.0}
_LONGROPE |= {"short_factor": [1 + i / 8 for i in range(12)], "long_factor": [2.0 + i for i in range(12)]}
_GRANITE = {"embedding_multiplier": 6.0, "residual_multiplier": 0.6, "attention_multiplier": 0.125}
_GRANITE |= {"logits_scaling": 4.0}
_GEMMA = {"head_dim": 48, "sliding_window": 8, "tie_word_embeddings": True}
_GEMMA |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
_GEMMA3 = _GEMMA | {"family": "gemma3_text", "query_pre_attn_scalar": 20}
_GEMMA3["rope_parameters"] = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": _LINEAR,
}
_GEMMA4 = _GEMMA | {"family": "gemma4_text", "hidden_size_per_layer_input": 0, "global_head_dim": 64}
_GEMMA4 |= {"final_logit_softcapping": 5.0}
_GEMMA4["rope_parameters"] = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "proportional", "rope_theta": 2000.0, "partial_rotary_factor": 0.25},
}
_GEMMA4_ROUTED = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_ROUTED |= {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 96,
}
_QWEN3_MOE = {"family": "qwen3_moe", "head_dim": 48, "moe_intermediate_size": 96}
_QWEN3_MOE |= {"num_experts": 6, "num_experts_per_tok": 2}
_EXPERTS = {"intermediate_size": 96, "num_local_experts": 6, "num_experts_per_tok": 2}

VARIANTS = PLAIN_VARIANTS | {
    "qwen3_yarn": {"family": "qwen3", "rope_parameters": _YARN},
    "qwen3_moe": _QWEN3_MOE | {"norm_topk_prob": True},
    # Of its four layers only the second is routed, and the chosen experts' weights do not sum to one.
    "qwen3_moe_sparse": _QWEN3_MOE
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    | {"use_sliding_window": True, "sliding_window": 8},
    "mixtral": _EXPERTS | {"family": "mixtral", "sliding_window": 8},
    "granite": _GRANITE | {"family": "granite", "attention_bias": True, "mlp_bias": True},
    "granitemoe": _GRANITE | _EXPERTS | {"family": "granitemoe", "tie_word_embeddings": True},
    "gemma3": _GEMMA3,
    "gemma3_wrapped": _GEMMA3 | {"wrapper": "gemma3"},
    "gemma4": _GEMMA4,
    "gemma4_moe": _GEMMA4_ROUTED,
    "gemma4_moe_wrapped": _GEMMA4_ROUTED | {"wrapper": "gemma4"},
    "mistral3_wrapped": {"family": "mistral", "sliding_window": None, "wrapper": "mistral3"},
    "phi3": {"family": "phi3", "pad_token_id": 0, "sliding_window": 8},
    "phi3_longrope": {"family": "phi3", "pad_token_id": 0, "rope_parameters": _LONGROPE}
    | {"original_max_position_embeddings": 32},
}

_VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
# A wrapper's model_type -> its vision_config.
_TOWERS = {
    "gemma3": _VISION | {"image_size": 32, "patch_size": 2},
    "gemma4": _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    "mistral3": _VISION | {"model_type": "pixtral", "image_size": 8, "patch_size": 2, "head_dim": 8},
}


def write_checkpoint(
    folder,
    family="llama",
    seed=0,
    *,
    dtype=torch.bfloat16,
    shard_size="1GB",
    old_keys=False,
    wrapper=None,
    old_names=True,
    **config,
):
    """`config` overrides `DEFAULTS`. `old_keys` spells config.json as transformers 4 did.

    `wrapper` is the model_type of a model with a vision tower around it. Without `old_names`, the tensors are
    named as transformers 5 holds them, with every family's experts stacked.
    """
    folder = Path(folder)
    keys = DEFAULTS | ({"head_dim": 48} if family == "qwen3" else {}) | json.loads(json.dumps(config))
    if wrapper:
        text = keys | {"model_type": family}
        keys = {"text_config": text, "vision_config": dict(_TOWERS[wrapper])}
        keys["tie_word_embeddings"] = text["tie_word_embeddings"]
    with torch.random.fork_rng(devices=[]):
        model = _auto(wrapper).from_config(transformers.AutoConfig.for_model(wrapper or family, **keys))
    _randomize(model, seed)
    _balance(model, seed)
    transformers.logging.disable_progress_bar()
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size, save_original_format=old_names)
    make_tokenizer().save_pretrained(folder)
    if old_keys:
        _use_old_keys(folder / "config.json", config)
    return folder


def write_variant(folder, name, **overrides):
    return write_checkpoint(folder, **VARIANTS[name] | overrides)


def load_reference(folder):
    """The checkpoint as transformers runs it, in fp32."""
    auto = _auto("text_config" in transformers.PreTrainedConfig.get_config_dict(folder)[0])
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return auto.from_pretrained(folder, dtype=torch.float32, **eager).eval()


def _auto(wrapped):
    return transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM


def open_path(path):
    return open_checkpoint(ModelSettings(path=str(path)))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def make_tokenizer():
    """Byte-level BPE. Like Llama's, it adds a start token, and so does its chat template."""
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, MERGES))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|begin|> $A", special_tokens=[("<|begin|>", BOS)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<|pad|>",
        unk_token="<|pad|>",
        bos_token="<|begin|>",
        eos_token="<|end|>",
        chat_template=CHAT_TEMPLATE,
    )


@torch.no_grad()
def _randomize(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in sorted(model.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(".bias"):
            parameter.copy_(0.2 * noise)
        elif parameter.ndim == 1:
            parameter.copy_(1 + 0.25 * noise)
        elif "embed" in name or "lm_head" in name:
            # Small beside the layers' outputs, or a tied head would repeat its input token.
            parameter.copy_(0.15 * noise)
        else:
            # Scores with a deviation of about 2 make attention sharp, but not chaotic.
            gain = 1.4 if "q_proj" in name or "k_proj" in name else 1.0
            parameter.copy_(gain * noise / parameter.shape[1] ** 0.5)


@torch.no_grad()
def _balance(model, seed):
    """Undoes what a family's multipliers do to the sizes that `_randomize` aims at."""
    config = model.config.get_text_config()
    if not config.model_type.startswith(("gemma3_", "gemma4_", "granite")):
        return
    decoder = model.get_decoder()
    gemma = config.model_type.startswith("gemma")
    if gemma or getattr(config, "embedding_multiplier", 1) > 1:
        decoder.embed_tokens.weight /= 16
        decoder.norm.weight *= 16 if config.tie_word_embeddings else 1
        decoder.norm.weight *= 1 if gemma else config.logits_scaling
    if config.model_type == "gemma3_text":
        for name, parameter in decoder.named_parameters():
            parameter -= float(name.endswith("norm.weight"))
    if config.model_type == "gemma4_text":
        scalars = 0.5 + 0.3 * torch.rand(len(decoder.layers), generator=torch.Generator().manual_seed(seed))
        for layer, scalar in zip(decoder.layers, scalars, strict=True):
            layer.layer_scalar.fill_(scalar)
            layer.self_attn.q_norm.weight *= 0.2
            if config.enable_moe_block:
                layer.router.proj.weight *= config.hidden_size**0.5


def _use_old_keys(path, given):
    keys = json.loads(path.read_text())
    rope = keys.pop("rope_parameters")
    keys["rope_theta"] = rope.pop("rope_theta")
    if rope["rope_type"] == "linear":
        rope["type"] = rope.pop("rope_type")
    keys["rope_scaling"] = None if rope.get("rope_type") == "default" else rope
    keys["torch_dtype"] = keys.pop("dtype")
    keys.pop("layer_types", None)
    if "sliding_window" in given:  # transformers 5 blanks a window that is switched off.
        keys["sliding_window"] = given["sliding_window"]
    path.write_text(json.dumps(keys, indent=2))
