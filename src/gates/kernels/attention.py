"""Causal attention over the paged cache.

Decode cuts a sequence at every SPLIT-th position and merges the parts in order, so the order of each sum
follows from the token's position alone. Sizes that vary with the batch are kept from Triton's specializer,
which could otherwise choose another layout for them.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from gates.formats.fp8_cache import PEAK_WEIGHT
from gates.kernels import e4m3
from gates.kernels.contract import PAGE, Batch, LayerCache
from gates.kernels.nvrtc import Constants, architecture, launch, load_kernel, shared_limit
from gates.kernels.overlap import FUSED, let_next_start, overlapped, prefetch, wait

# At the 8B shape and 4,096 tokens on an H100, splits of 64 are up to 3% slower, and splits of 256 15%.
SPLIT = 128
MERGED_AT_ONCE = 8
PREFILL_QUERIES = 64
PREFILL_KEYS = 64
WIDE_HEAD_BYTES = 106_496  # of shared memory, for that many keys of a head wider than 128
# A head wider than this takes smaller blocks, which fit every GPU's shared memory.
WIDE_HEAD, WIDEST_QUERIES, WIDEST_KEYS = 256, 16, 32
NO_WINDOW = 1 << 30
SMALLEST_DOT = 16

FP8_SPLIT_SOURCES = ("threads.cuh", "fp8_split.cu")
FP8_SPLIT_DIMS = (64, 128, 256)
FP8_SPLIT_HEADS, FP8_SPLIT_THREADS = 8, 128  # of one block


@triton.jit
def _cache_places(
    table: tl.tensor,
    tokens: tl.tensor,
    seen: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
) -> tl.tensor:
    pages = tl.load(table + tokens // PAGE, seen, other=0).to(tl.int64)
    return (((pages * KV_HEADS + kv_head) * PAGE + tokens % PAGE) * DIM)[:, None]


@triton.jit
def _cached(places: tl.tensor, mask: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Keys or values in bf16, or the codes of an fp8 cache in fp16, without their scale."""
    found = tl.load(places, mask, other=0.0)
    if scales is not None:
        found = e4m3.decoded(found)
    return found


@triton.jit(do_not_specialize=["width", "splits"])
def _attend_split(
    rotated: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    width: tl.int32,
    splits: tl.int32,
    means: tl.tensor,
    log_weights: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
    PAGE: tl.constexpr,
    GROUP_SPAN: tl.constexpr,
    SPLIT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One split of one KV head of one row: its weighted mean of the values, and log2 of its total weight."""
    let_next_start(OVERLAP)
    split, kv_head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    dims, members = tl.arange(0, SPAN)[None, :], tl.arange(0, GROUP_SPAN)[:, None]
    position = tl.load(positions + row)
    tokens = split * SPLIT + tl.arange(0, SPLIT)
    seen = (tokens <= position) & (position - tokens < WINDOW)
    starts = _cache_places(tables + row * width, tokens, seen, kv_head, KV_HEADS, DIM, PAGE)
    places = starts + dims
    active = (split * SPLIT <= position) & (position - (split + 1) * SPLIT + 1 < WINDOW)
    if active & (tl.num_programs(2) == 1):  # more rows are bound by bytes, and not by latency
        for first in tl.static_range(0, DIM, 32):
            prefetch(keys + starts + first, OVERLAP)
            prefetch(values + starts + first, OVERLAP)
    if scales is not None:
        q_scale, v_scale = tl.load(scales + kv_head), tl.load(scales + 2 * KV_HEADS + kv_head)
        qk_scale = q_scale * tl.load(scales + KV_HEADS + kv_head)
    wait(OVERLAP)
    if active:
        heads = kv_head * GROUP + members
        queries = (members < GROUP) & (dims < DIM)
        q = tl.load(rotated + (row * (GROUP + 1) * KV_HEADS + heads) * DIM + dims, queries, other=0.0)
        k = _cached(keys + places, seen[:, None] & (dims < DIM), scales)
        v = _cached(values + places, seen[:, None] & (dims < DIM), scales)
        if scales is not None:
            q = e4m3.decoded(e4m3.scaled(q, q_scale, keys))
        products = tl.dot(q, tl.trans(k))
        if scales is not None:
            products *= qk_scale
        scores = tl.where(seen[None, :], products * SCALE, -float("inf"))
        peak = tl.max(scores, 1, keep_dims=True)
        weights = tl.exp2(scores - peak)
        total = tl.sum(weights, 1, keep_dims=True)
        part = (row * GROUP * KV_HEADS + heads) * splits + split
        if scales is not None:
            weights = e4m3.rounded_weights(weights, keys)
        mean = tl.dot(weights.to(v.dtype), v) / total
        if scales is not None:
            mean *= v_scale * (1 / e4m3.PEAK_WEIGHT)
        tl.store(means + part * DIM + dims, mean, queries)
        tl.store(log_weights + part, peak + tl.log2(total), members < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    means: tl.tensor,
    log_weights: tl.tensor,
    positions: tl.tensor,
    splits: tl.int32,
    out: tl.tensor,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
    SPLIT: tl.constexpr,
    AT_ONCE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    row = tl.program_id(1).to(tl.int64)
    head = row * HEADS + tl.program_id(0)
    dims = tl.arange(0, SPAN)[None, :]
    position = tl.load(positions + row)
    end = position // SPLIT + 1
    peak, total = tl.full((1, 1), -float("inf"), tl.float32), tl.zeros((1, 1), tl.float32)
    mixed = tl.zeros((1, SPAN), tl.float32)
    wait(OVERLAP)
    for first in tl.range(tl.maximum(position - WINDOW + 1, 0) // SPLIT, end, AT_ONCE, num_stages=1):
        split = first + tl.arange(0, AT_ONCE)[:, None]
        logs = tl.load(log_weights + head * splits + split, split < end, other=-float("inf"))
        parts = tl.load(means + (head * splits + split) * DIM + dims, (split < end) & (dims < DIM), other=0.0)
        higher = tl.maximum(peak, tl.max(logs, 0, keep_dims=True))
        fade, weights = tl.exp2(peak - higher), tl.exp2(logs - higher)
        total = total * fade + tl.sum(weights, 0, keep_dims=True)
        mixed = mixed * fade + tl.sum(weights * parts, 0, keep_dims=True)
        peak = higher
    tl.store(out + head * DIM + dims, mixed / total, dims < DIM)


@triton.jit(do_not_specialize=["width"])
def _attend_prefill(
    rotated: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    width: tl.int32,
    bounds: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """QUERIES consecutive rows of one head of one sequence, with a running softmax. The longest go first."""
    head, first_row = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERIES
    dims = tl.arange(0, SPAN)[None, :]
    row = first_row + tl.arange(0, QUERIES)[:, None]
    before = tl.load(bounds + tl.program_id(2))  # the rows of other sequences
    rows, table = tl.load(bounds + tl.program_id(2) + 1) - before, tables + before * width
    start, place = tl.load(positions + before), (before + row).to(tl.int64)
    end = tl.where(first_row < rows, start + tl.minimum(first_row + QUERIES, rows), 0)
    inside = (row < rows) & (dims < DIM)
    q = tl.load(rotated + (place * (GROUP + 1) * KV_HEADS + head) * DIM + dims, inside, other=0.0)
    if scales is not None:
        q_scale = tl.load(scales + head // GROUP)
        q = e4m3.decoded(e4m3.scaled(q, q_scale, keys))
    # Finite, since a window can hide a whole block of keys from a row.
    peak, total = tl.full((QUERIES, 1), -3e38, tl.float32), tl.zeros((QUERIES, 1), tl.float32)
    mixed = tl.zeros((QUERIES, SPAN), tl.float32)
    for first in range(tl.maximum(start + first_row - WINDOW + 1, 0) // KEYS * KEYS, end, KEYS):
        tokens = first + tl.arange(0, KEYS)
        held = (tokens < end) & (start - tokens < WINDOW)  # pages that the window has left hold anything
        places = _cache_places(table, tokens, held, head // GROUP, KV_HEADS, DIM, PAGE) + dims
        cached = held[:, None] & (dims < DIM)
        age = start + row - tokens[None, :]
        scores = tl.dot(q, tl.trans(_cached(keys + places, cached, scales))) * SCALE
        if scales is not None:
            scores *= q_scale * tl.load(scales + KV_HEADS + head // GROUP)
        scores = tl.where((age >= 0) & (age < WINDOW), scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        fade, weights = tl.exp2(peak - higher), tl.exp2(scores - higher)
        total = total * fade + tl.sum(weights, 1, keep_dims=True)
        if scales is not None:
            weights = e4m3.rounded_weights(weights, keys)
        mixed = tl.dot(weights.to(q.dtype), _cached(values + places, cached, scales), mixed * fade)
        peak = higher
    if scales is not None:
        mixed *= tl.load(scales + 2 * KV_HEADS + head // GROUP) * (1 / e4m3.PEAK_WEIGHT)
    tl.store(out + (place * GROUP * KV_HEADS + head) * DIM + dims, mixed / total, inside)


def fp8_split_constants(scale: float, window: int, kv_heads: int, group: int, dim: int) -> Constants:
    sizes = {"WINDOW": window, "KV_HEADS": kv_heads, "GROUP": group, "DIM": dim, "SPLIT": SPLIT}
    return ("SCALE", f"{scale:.9e}f"), ("PEAK_WEIGHT", f"{PEAK_WEIGHT}f"), *sizes.items()


def attend(rotated: Tensor, batch: Batch, cache: LayerCache, window: int | None, scale: float) -> Tensor:
    _, kv_heads, _, dim = cache.keys.shape
    rows, heads = len(rotated), rotated.shape[1] // dim - kv_heads
    group, span = heads // kv_heads, max(triton.next_power_of_2(dim), SMALLEST_DOT)
    window = min(window or NO_WINDOW, NO_WINDOW)
    width = batch.tables.shape[1]
    inputs = (rotated, *e4m3.operands(cache), batch.positions, batch.tables, width)
    shape = (math.log2(math.e) * scale, window, kv_heads, group, dim, span, PAGE)
    out = rotated.new_empty(rows, heads * dim)
    if batch.sequences:
        sizes, bounds = batch.sequences
        fits = span <= 128 or shared_limit(out.device) >= WIDE_HEAD_BYTES
        queries, keys = PREFILL_QUERIES, PREFILL_KEYS if fits else PREFILL_KEYS // 2
        if span > WIDE_HEAD:
            queries, keys = WIDEST_QUERIES, WIDEST_KEYS
        grid = (heads, triton.cdiv(max(sizes), queries), len(sizes))
        _attend_prefill[grid](*inputs, bounds, out, *shape, queries, keys, num_stages=2, **FUSED)
        return out

    split = WIDEST_KEYS if span > WIDE_HEAD else SPLIT
    splits = triton.cdiv(width * PAGE, split)
    means = out.new_empty(rows, heads, splits, dim, dtype=torch.float32)
    log_weights = means.new_empty(rows, heads, splits)
    group_span, overlap = max(triton.next_power_of_2(group), SMALLEST_DOT), overlapped(out)
    if inputs[1].dtype == torch.float8_e4m3fn and dim in FP8_SPLIT_DIMS:
        defined = fp8_split_constants(*shape[:5])
        kernel = load_kernel("fp8_split", FP8_SPLIT_SOURCES, defined, architecture(out.device))
        grid = (splits, kv_heads * triton.cdiv(group, FP8_SPLIT_HEADS), rows)
        launch(kernel, grid, FP8_SPLIT_THREADS, *inputs, means, log_weights, overlap=overlap["OVERLAP"])
    else:
        outputs = (splits, means, log_weights)
        _attend_split[splits, kv_heads, rows](*inputs, *outputs, *shape, group_span, split, **overlap)
    merging = (window, heads, dim, span, split, MERGED_AT_ONCE)
    _merge_splits[heads, rows](
        means, log_weights, batch.positions, splits, out, *merging, num_warps=1, **overlap
    )
    return out
