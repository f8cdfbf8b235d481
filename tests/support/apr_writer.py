"""Writes APR v2 files from the format's description, as aprender's two importers would."""

import json
import struct
import zlib

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from support.gguf_writer import write_gguf

ROW_MAJOR = 1 << 10
NUMBERS = {"F32": 0, "F16": 1, "BF16": 30, "Q4_K": 12, "Q6_K": 14, "Q4": 128, "Q8": 129}


def padded(data):
    return data + bytes(-len(data) % 64)


def sealed(data):
    """With both checksums made right."""
    data = data[:40] + struct.pack("<I", zlib.crc32(data[:40] + data[44:64])) + data[44:-4]
    return data + struct.pack("<I", zlib.crc32(data))


def apr_bytes(metadata, tensors, flags=ROW_MAJOR):
    """`tensors` maps a name to (type number, shape, bytes)."""
    text, index, data = json.dumps(metadata).encode(), b"", b""
    for name, (number, shape, content) in sorted(tensors.items()):
        index += struct.pack("<H", len(name)) + name.encode() + bytes([number, len(shape)])
        index += b"".join(struct.pack("<Q", each) for each in (*shape, len(data), len(content)))
        data += padded(content)
    index_at = 64 + len(padded(text))
    header = b"APR\0\2\0" + struct.pack("<HIQI", flags, len(tensors), 64, len(text))
    header += struct.pack("<QQ", index_at, index_at + len(padded(index)))
    return sealed(padded(header) + padded(text) + padded(index) + data + bytes(4))


def encoded(tensor, kind):
    """The entry, and the fp32 values that it stands for."""
    flat = tensor.float().flatten()
    if kind == "Q8":
        scale = flat.abs().max() / 127
        codes = (flat / scale).round()
        content, values = struct.pack("<f", scale) + codes.to(torch.int8).numpy().tobytes(), codes * scale
    elif kind == "Q4":
        blocks = torch.nn.functional.pad(flat, (0, -len(flat) % 32)).view(-1, 32)
        scales = blocks.abs().amax(1, keepdim=True) / 7
        codes = (blocks / scales).round()
        pairs = ((codes[:, 0::2] + 8) + 16 * (codes[:, 1::2] + 8)).to(torch.uint8)
        content = torch.cat((scales.half().view(torch.uint8), pairs), dim=1).numpy().tobytes()
        values = (codes * scales.half().float()).flatten()[: len(flat)]
    else:
        values = flat.to({"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[kind])
        content = values.view(torch.uint8).numpy().tobytes()
    return (NUMBERS[kind], tuple(tensor.shape), content), values.float().view(tensor.shape)


def write_apr(folder, path, kind="BF16", metadata=None, tensors=None, *, via_gguf=False, flags=ROW_MAJOR):
    """`metadata` and `tensors` replace entries, and None drops one. A tensor may be a finished entry."""
    config = transformers.AutoConfig.from_pretrained(folder)
    keys = {
        "model_type": "Auto",
        "architecture": config.model_type,
        "license": None,
        "num_layers": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        "num_kv_heads": config.num_key_value_heads,
        "head_dim": getattr(config, "head_dim", None),
        "rope_theta": config.rope_parameters["rope_theta"],
        "rope_type": 2 if config.model_type.startswith("qwen") else 0,
    }
    sizes = ("hidden_size", "vocab_size", "intermediate_size", "max_position_embeddings", "rms_norm_eps")
    keys |= {key: getattr(config, key) for key in sizes}
    if not via_gguf:
        keys["num_experts"] = getattr(config, "num_local_experts", None)
        keys |= {key: getattr(config, key, None) for key in ("num_experts_per_tok", "moe_intermediate_size")}
    own, weights = (_from_gguf if via_gguf else _from_folder)(folder, path, config)
    if config.tie_word_embeddings:
        weights["lm_head.weight"] = weights.get("token_embd.weight", weights.get("model.embed_tokens.weight"))
        keys["tied_embeddings"] = True
    entries = {
        name: each if isinstance(each, tuple) else encoded(each, kind if each.ndim > 1 else "F32")[0]
        for name, each in (weights | (tensors or {})).items()
        if each is not None
    }
    for name, (number, shape, content) in entries.items():
        if name.endswith("_exps.weight"):  # The importer turns only the shapes of matrices.
            entries[name] = number, shape[::-1], content
    path.write_bytes(apr_bytes(keys | own | (metadata or {}), entries, flags))
    return path


def _from_folder(folder, path, config):
    model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    keys = {
        "tokenizer.vocabulary": tokens + ["<unk>"] * (config.vocab_size - len(tokens)),
        "tokenizer.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.model_type": "BPE",
        "tokenizer.bos_token_id": config.bos_token_id,
        "tokenizer.eos_token_id": config.eos_token_id,
    }
    return keys, load_file(folder / "model.safetensors")


def _from_gguf(folder, path, config):
    reader = gguf.GGUFReader(write_gguf(folder, path.with_suffix(".source"), "F32"))
    same = ("model", "merges", "token_type", "bos_token_id", "eos_token_id", "add_bos_token")
    names = {"tokens": "vocabulary", "pre": "pre_type"} | {key: key for key in same}
    keys = {
        f"tokenizer.{new}": reader.fields[f"tokenizer.ggml.{old}"].contents() for old, new in names.items()
    }
    keys |= {"original_format": "gguf", "chat_template": reader.fields["tokenizer.chat_template"].contents()}
    return keys, {each.name: torch.from_numpy(np.array(each.data)) for each in reader.tensors}
