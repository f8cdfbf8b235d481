"""How much memory a run will need, from shapes alone."""

import math
from collections.abc import Sequence

import torch

from gates.checkpoint.base import Checkpoint
from gates.checkpoint.spec import EMBEDDING, HEAD, Attention, ModelSpec
from gates.engines.native.cache import DTYPES, PREFILL_CHUNK, layer_shape
from gates.formats.registry import AS_STORED, find_format, head_matrices, is_lossless
from gates.settings.policy import Policy


def token_bytes(attention: Attention, kv_cache: str) -> int:
    """The key and the value of one token in one layer."""
    return 2 * attention.kv_heads * attention.head_dim * DTYPES[kv_cache].itemsize


def cache_bytes(spec: ModelSpec, lengths: Sequence[int], device: torch.device, kv_cache: str = "bf16") -> int:
    shapes = (layer_shape(attention, lengths, PREFILL_CHUNK[device.type]) for attention in spec.attention)
    return sum(map(math.prod, shapes)) * DTYPES[kv_cache].itemsize


def weight_bytes(model: Checkpoint, policies: Sequence[Policy], device: torch.device) -> int:
    """For policies that share a `WeightStore`."""

    def bits(name: str, as_stored: float) -> float:
        if device.type == "cpu" or not find_format(name).has_kernel:
            return 32
        return as_stored if name == AS_STORED else find_format(name).bits

    def size(count: int, formats: set[str], as_stored: float) -> float:
        return sum(count * bits(name, as_stored) / 8 for name in formats)

    spec = model.spec
    copy = {AS_STORED} if any(policy.prefill == "bf16" for policy in policies) else set()
    heads = copy | {name for policy in policies for name in head_matrices(policy.head)}
    table = spec.vocab_size * spec.hidden_size
    embedding_bits = model.stored_bits[EMBEDDING]
    head_bits = model.stored_bits.get(HEAD, embedding_bits)
    if not spec.tied_head:
        total = size(table, heads, head_bits) + size(table, {AS_STORED}, embedding_bits)
    else:  # the embedding is the head, as stored unless every policy has it in a lossless format
        total = size(table, heads if all(map(is_lossless, heads)) else heads | {AS_STORED}, head_bits)
    for site in spec.sites():
        counts = {module: math.prod(shape) for module, shape in spec.modules(*site).items()}
        count = sum(counts.values())
        as_stored = sum(each * model.stored_bits[module] for module, each in counts.items()) / count
        formats = {model.quant_config.format_of(policy, *site) for policy in policies}
        total += size(count, copy | formats, as_stored)
    return round(total)
