"""Converts a checkpoint with a byte-level tokenizer to GGUF, since llama.cpp's packages lack its converter.

python tests/support/gguf_writer.py FOLDER FILE PRE_TOKENIZER
"""

import json
import math
import re
import sys
from pathlib import Path

import gguf
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
ARCHITECTURES |= {"gemma3_text": "gemma3", "gemma4_text": "gemma4"}


def write_gguf(folder, path, kind="BF16", pre="gpt-2", metadata=None, tensors=None, split=0):
    """`metadata` and `tensors` replace entries, and None drops one. A tensor may be (bytes, type name)."""
    config = transformers.AutoConfig.from_pretrained(folder)
    family = ARCHITECTURES.get(config.model_type, config.model_type)
    keys = {f"{family}.{key}": value for key, value in _architecture(config, family).items()}
    keys |= _tokenizer(Path(folder), config, pre) | (metadata or {})
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", family), split_max_tensors=split)
    for key, value in keys.items():
        if value is not None:
            kind_of_value = gguf.GGUFValueType.UINT32 if type(value) is int else None
            writer.add_key_value(key, value, kind_of_value or gguf.GGUFValueType.get_type(value))
    for name, tensor in (_tensors(Path(folder), config, family) | (tensors or {})).items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
        elif tensor is not None:
            stored = gguf.GGMLQuantizationType["F32" if tensor.ndim == 1 or "gate_inp" in name else kind]
            writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _heads(config, layer):
    """The number of KV heads, and their size."""
    if config.model_type == "gemma4_text":
        config = config.per_layer_config[layer]
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_key_value_heads, size


def _architecture(config, family):
    given, last = config.to_dict(), config.num_hidden_layers - 1
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    kv_heads, size = _heads(config, last)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        "expert_count": given.get("num_local_experts", given.get("num_experts")),
        "expert_used_count": given.get("num_experts_per_tok", given.get("top_k_experts")),
        "expert_feed_forward_length": given.get("moe_intermediate_size"),
        "attention.scale": given.get("attention_multiplier"),
        "embedding_scale": given.get("embedding_multiplier"),
        "residual_scale": given.get("residual_multiplier"),
        "logit_scale": given.get("logits_scaling"),
        "final_logit_softcapping": given.get("final_logit_softcapping"),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if family == "phi3":
        keys["rope.dimension_count"] = int(size * rope.get("partial_rotary_factor", 1))
        keys["attention.sliding_window"] = config.sliding_window or 0
    if rope["rope_type"] == "longrope":
        short = rope["original_max_position_embeddings"]
        gain = math.sqrt(1 + math.log(config.max_position_embeddings / short, short))
        keys["rope.scaling.attn_factor"] = gain
    if family.startswith("gemma"):
        sliding = [kind == "sliding_attention" for kind in config.layer_types]
        keys["attention.sliding_window"] = config.sliding_window
        keys["attention.sliding_window_pattern"] = sliding if family == "gemma4" else sliding.index(False) + 1
        keys["rope.freq_base_swa"] = float(config.rope_parameters["sliding_attention"]["rope_theta"])
    if family == "gemma4":
        keys["attention.head_count_kv"] = [_heads(config, layer)[0] for layer in range(last + 1)]
        keys["embedding_length_per_layer_input"] = 0
        for key in ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"):
            keys[key] = _heads(config, 0)[1]
    return keys


def _tokenizer(folder, config, pre):
    stored = json.loads((folder / "tokenizer.json").read_bytes())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = {index: token for token, index in tokenizer.get_vocab().items()}
    types = dict.fromkeys(tokens, gguf.TokenType.NORMAL)
    for added in stored["added_tokens"]:
        types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    ids = range(config.vocab_size)
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [tokens.get(index, f"[PAD{index}]") for index in ids],
        "token_type": [int(types.get(index, gguf.TokenType.UNUSED)) for index in ids],
        "merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in stored["model"]["merges"]],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": tokenizer("").input_ids == [tokenizer.bos_token_id],
    }
    template = {"tokenizer.chat_template": tokenizer.chat_template}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template


def _tensors(folder, config, family):
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    _, size = _heads(config, config.num_hidden_layers - 1)
    tensors = {}
    for name, tensor in _stacked(load_file(folder / "model.safetensors")).items():
        if family.startswith(("llama", "granite")) and (".q_proj." in name or ".k_proj." in name):
            # Row i of a head's first half goes to 2i, and row i of its second half to 2i + 1.
            order = [row - row % size + row % size // 2 + row % 2 * size // 2 for row in range(len(tensor))]
            tensor = tensor[torch.tensor(order)]
        if family == "gemma3" and name.endswith("norm.weight"):
            tensor = tensor.float() + 1
        name = name.replace("router.scale", "router.proj.scale")
        name = name.replace("router.per_expert_scale", "experts.down_proj.scale")
        name += "" if name.endswith((".weight", ".bias", ".scale")) else ".weight"
        tensors[names.get_name(name, (".weight", ".bias", ".scale"))] = tensor
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    if rope["rope_type"] == "llama3":
        plain, _ = LlamaRotaryEmbedding.compute_default_rope_parameters(config)
        tensors["rope_freqs.weight"] = plain / LlamaRotaryEmbedding(config).inv_freq
    if rope["rope_type"] == "proportional":
        rotated = torch.arange(size // 2) < size // 2 * rope["partial_rotary_factor"]
        tensors["rope_freqs.weight"] = torch.where(rotated, 1.0, 1e30)
    if rope["rope_type"] == "longrope":
        for kind in ("short", "long"):
            tensors[f"rope_factors_{kind}.weight"] = torch.tensor(rope[f"{kind}_factor"])
    return tensors


def _stacked(tensors):
    """With a stack for each of the experts' three matrices. Gemma 4's gate and up stay fused."""
    stacks, rest = {}, {}
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"(.*)\.\w+\.experts\.(\d+)\.(\w+)\.weight", name):
            part = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.get(found[3], found[3])
            stacks.setdefault(f"{found[1]}.mlp.experts.{part}", {})[int(found[2])] = tensor
        elif name.endswith("input_linear.weight"):
            for part, half in zip(("gate_proj", "up_proj"), tensor.chunk(2, 1), strict=True):
                rest[name.replace("block_sparse_moe.input_linear", f"mlp.experts.{part}")] = half
        else:
            rest[name] = tensor
    return rest | {name: torch.stack([each[i] for i in range(len(each))]) for name, each in stacks.items()}


if __name__ == "__main__":
    write_gguf(sys.argv[1], sys.argv[2], pre=sys.argv[3])
