"""The q/k norms, the rotary embedding and the cache write, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gates.kernels import e4m3
from gates.kernels.contract import PAGE, Batch, LayerCache, Rotation
from gates.kernels.overlap import let_next_start, overlapped, wait


@triton.jit
def _rotate(
    source: tl.tensor,
    inside: tl.tensor,
    norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    EPS: tl.constexpr,
    PAIRS: tl.constexpr,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """source: [heads, 1] pointers. `sin` is negated in the first half, whose partners are in the second."""
    dims = tl.arange(0, SPAN)[None, :]
    partners = (dims + PAIRS) % (2 * PAIRS)
    own, partner = tl.load(source + dims, inside, other=0.0), tl.load(source + partners, inside, other=0.0)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / DIM + EPS)
        own, partner = own * factor * tl.load(norm + dims % DIM), partner * factor * tl.load(norm + partners)
    return own * cos + partner * sin


@triton.jit(do_not_specialize=["table_stride"])
def _rope_store(
    qkv: tl.tensor,
    rotated: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.int32,
    cosines: tl.tensor,
    sines: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    EPS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_SPAN: tl.constexpr,
    PAIRS: tl.constexpr,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
    PAGE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program for each row and KV head, with the query heads that share it."""
    let_next_start(OVERLAP)
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims, members = tl.arange(0, SPAN)[None, :], tl.arange(0, GROUP_SPAN)[:, None]
    position = tl.load(positions + row)
    page = tl.load(tables + row * table_stride + position // PAGE).to(tl.int64)
    angles = position * PAIRS + dims % PAIRS
    cos, sin = tl.load(cosines + angles), tl.load(sines + angles) * tl.where(dims < PAIRS, -1.0, 1.0)
    if 2 * PAIRS < DIM:
        cos, sin = tl.where(dims < 2 * PAIRS, cos, 1.0), tl.where(dims < 2 * PAIRS, sin, 0.0)
    if scales is not None:
        k_scale, v_scale = tl.load(scales + KV_HEADS + kv_head), tl.load(scales + 2 * KV_HEADS + kv_head)
    wait(OVERLAP)

    source, target = qkv + row * (GROUP + 2) * KV_HEADS * DIM, rotated + row * (GROUP + 1) * KV_HEADS * DIM
    q_start, k_start = (kv_head * GROUP + members) * DIM, (GROUP * KV_HEADS + kv_head) * DIM
    inside = dims < DIM
    q = _rotate(source + q_start, inside & (members < GROUP), q_norm, cos, sin, EPS, PAIRS, DIM, SPAN)
    k = _rotate(source + k_start, inside, k_norm, cos, sin, EPS, PAIRS, DIM, SPAN)
    v = tl.load(source + k_start + KV_HEADS * DIM + dims, inside, other=0.0)
    if VALUE_NORM:
        v *= tl.rsqrt(tl.sum(v * v, 1, keep_dims=True) / DIM + EPS)
    cached = ((page * KV_HEADS + kv_head) * PAGE + position % PAGE) * DIM + dims
    tl.store(target + q_start + dims, q, inside & (members < GROUP))
    tl.store(target + k_start + dims, k, inside)
    if scales is not None:
        k, v = e4m3.scaled(k, k_scale, keys), e4m3.scaled(v, v_scale, values)
    tl.store(keys + cached, k, inside)
    tl.store(values + cached, v, inside)


def rope_store(qkv: Tensor, rotation: Rotation, batch: Batch, cache: LayerCache) -> Tensor:
    _, kv_heads, _, dim = cache.keys.shape
    group = qkv.shape[1] // (kv_heads * dim) - 2
    rotated = qkv.new_empty(len(qkv), (group + 1) * kv_heads * dim, dtype=torch.bfloat16)
    table_stride = 0 if len(batch.tables) == 1 else batch.tables.shape[1]
    pairs = rotation.cos.shape[1]
    shape = (kv_heads, group, triton.next_power_of_2(group), pairs, dim, triton.next_power_of_2(dim), PAGE)
    _rope_store[len(qkv), kv_heads](
        qkv,
        rotated,
        *e4m3.operands(cache),
        batch.positions,
        batch.tables,
        table_stride,
        *rotation,
        *shape,
        **overlapped(qkv),
    )
    return rotated
