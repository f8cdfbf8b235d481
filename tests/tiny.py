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
VARIANTS = {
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


def write_checkpoint(
    folder, family="llama", seed=0, *, dtype=torch.bfloat16, shard_size="1GB", old_keys=False, **config
):
    """`config` overrides `DEFAULTS`. `old_keys` spells config.json as transformers 4 did."""
    folder = Path(folder)
    keys = DEFAULTS | ({"head_dim": 48} if family == "qwen3" else {}) | json.loads(json.dumps(config))
    with torch.random.fork_rng(devices=[]):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **keys)
        )
    _randomize(model, seed)
    transformers.logging.disable_progress_bar()
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)
    if old_keys:
        _use_old_keys(folder / "config.json", config)
    return folder


def write_variant(folder, name, **overrides):
    return write_checkpoint(folder, **VARIANTS[name] | overrides)


def load_reference(folder):
    """The checkpoint as transformers runs it, in fp32."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()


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
