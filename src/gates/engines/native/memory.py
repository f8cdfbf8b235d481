"""How much memory a run will need, from shapes alone."""

from collections.abc import Sequence

import torch

from gates.checkpoint.spec import ModelSpec
from gates.engines.native.cache import DTYPES, pages_for
from gates.formats.registry import AS_STORED, find_format, head_matrices, is_lossless
from gates.kernels.contract import PAGE
from gates.settings.policy import ROLES, Policy


def token_bytes(spec: ModelSpec, kv_cache: str) -> int:
    """The key and the value of one token in one layer."""
    return 2 * spec.attention[0].kv_heads * spec.attention[0].head_dim * DTYPES[kv_cache].itemsize


def cache_bytes(spec: ModelSpec, lengths: Sequence[int], kv_cache: str = "bf16") -> int:
    return spec.layers * token_bytes(spec, kv_cache) * PAGE * sum(map(pages_for, lengths))


def weight_bytes(
    spec: ModelSpec,
    policies: Sequence[Policy],
    device: torch.device,
    stored_bits: float = 16,
    table_bits: tuple[float, float] = (16, 16),
) -> int:
    """For policies that share a `WeightStore`. The bits are the `Checkpoint`'s."""

    def bits(name: str, as_stored: float) -> float:
        if device.type == "cpu" or not find_format(name).has_kernel:
            return 32
        return as_stored if name == AS_STORED else find_format(name).bits

    def size(count: int, formats: set[str], as_stored: float) -> float:
        return sum(count * bits(name, as_stored) / 8 for name in formats)

    copy = {AS_STORED} if any(policy.prefill == "bf16" for policy in policies) else set()
    heads = copy | {name for policy in policies for name in head_matrices(policy.head)}
    table = spec.vocab_size * spec.hidden_size
    embedding_bits, head_bits = table_bits
    if not spec.tied_head:
        total = size(table, heads, head_bits) + size(table, {AS_STORED}, embedding_bits)
    else:  # the embedding is the head, as stored unless every policy has it in a lossless format
        total = size(table, heads if all(map(is_lossless, heads)) else heads | {AS_STORED}, head_bits)
    for role in ROLES:
        count = sum(rows * columns for rows, columns in spec.modules(role, 0).values())
        for layer in range(spec.layers):
            total += size(count, copy | {policy.format_of(role, layer) for policy in policies}, stored_bits)
    return round(total)
