"""Converts a checkpoint with a byte-level tokenizer to GGUF, since llama.cpp's packages lack its converter.

python tests/gguf_writer.py FOLDER FILE PRE_TOKENIZER
"""

import json
import sys
from pathlib import Path

import gguf
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding


def write_gguf(folder, path, kind="BF16", pre="gpt-2", metadata=None, tensors=None, split=0):
    """`metadata` and `tensors` replace entries, and None drops one. A tensor may be (bytes, type name)."""
    config = transformers.AutoConfig.from_pretrained(folder)
    family = "llama" if config.model_type == "mistral" else config.model_type
    keys = {f"{family}.{key}": value for key, value in _architecture(config).items()}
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
            stored = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
            writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _architecture(config):
    rope = config.rope_parameters
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": _head_dim(config),
        "attention.value_length": _head_dim(config),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] == "linear":
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope["factor"]}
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
    size = _head_dim(config)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if family == "llama" and (".q_proj." in name or ".k_proj." in name):
            # Row i of a head's first half goes to 2i, and row i of its second half to 2i + 1.
            order = [row - row % size + row % size // 2 + row % 2 * size // 2 for row in range(len(tensor))]
            tensor = tensor[torch.tensor(order)]
        tensors[names.get_name(name, (".weight", ".bias"))] = tensor
    if config.rope_parameters["rope_type"] == "llama3":
        plain, _ = LlamaRotaryEmbedding.compute_default_rope_parameters(config)
        tensors["rope_freqs.weight"] = plain / LlamaRotaryEmbedding(config).inv_freq
    return tensors


if __name__ == "__main__":
    write_gguf(sys.argv[1], sys.argv[2], pre=sys.argv[3])
