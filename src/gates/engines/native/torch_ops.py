"""`Ops` in plain torch: the CPU path, and the reference for the kernels.

Torch's vector code and its scalar tail round some functions differently, so a value's bits could depend on
where its row lies in memory. Those steps run one row at a time.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from gates.engines.protocols import NOT_FINITE
from gates.formats.fp8_cache import cache_codes, fp8_softmax
from gates.kernels.contract import KEYS, PAGE, VALUES, Batch, LayerCache, Rotation, Route, Routing

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    if update is not None:
        residual = residual + update
    return residual, norm(residual, weight, eps).bfloat16()


def store(pages: Tensor, batch: Batch, rows: Tensor, scales: Tensor | None = None) -> None:
    """Write [rows, kv_heads × head_dim] into one layer's keys or values. `scales` is [kv_heads], for fp8."""
    positions = batch.positions.long()
    page = batch.tables.expand(len(positions), -1).gather(1, positions[:, None] // PAGE).flatten()
    rows = rows.reshape(len(positions), pages.shape[1], -1)
    stored = rows.to(pages.dtype) if scales is None else cache_codes(rows, scales[:, None])
    pages.view(torch.uint8)[page, :, positions % PAGE] = stored.contiguous().view(torch.uint8)


def rope_store(qkv: Tensor, rotation: Rotation, batch: Batch, cache: LayerCache) -> Tensor:
    _, kv_heads, _, head_dim = cache.keys.shape
    heads = qkv.unflatten(1, (-1, head_dim))
    q, k, v = heads.split((heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads), dim=1)
    if rotation.q_norm is not None and rotation.k_norm is not None:
        q, k = norm(q, rotation.q_norm, rotation.eps), norm(k, rotation.k_norm, rotation.eps)
    if rotation.value_norm:
        v = norm(v, 1.0, rotation.eps)
    pairs = rotation.cos.shape[1]
    first, second, rest = torch.cat((q, k), dim=1).split((pairs, pairs, head_dim - 2 * pairs), dim=2)
    cos, sin = rotation.cos[batch.positions, None], rotation.sin[batch.positions, None]
    rotated = torch.cat((first * cos - second * sin, second * cos + first * sin, rest), dim=2).bfloat16()
    store(cache.keys, batch, rotated[:, -kv_heads:], cache.scale(KEYS))
    store(cache.values, batch, v, cache.scale(VALUES))
    return rotated.flatten(1)


def _gather(pages: Tensor, tables: Tensor) -> Tensor:
    """[sequences, kv_heads, positions, head_dim] fp32."""
    found = pages.index_select(0, tables.flatten()).unflatten(0, tables.shape).transpose(1, 2)
    return found.to(torch.float32, memory_format=torch.contiguous_format).flatten(2, 3)


def attend(rotated: Tensor, batch: Batch, cache: LayerCache, window: int | None, scale: float) -> Tensor:
    if batch.sequences is not None:
        bounds = batch.sequences.bounds.tolist()
    elif int(batch.positions.max()) > 2 * int(batch.positions.median()) + PAGE:
        bounds = list(range(len(rotated) + 1))  # Gathered together, each row would be as long as the longest.
    else:
        return _attend(rotated, batch, cache, window, scale)
    mixed = []
    for first, end in pairwise(bounds):
        own = batch._replace(positions=batch.positions[first:end], tables=batch.tables[first : first + 1])
        mixed.append(_attend(rotated[first:end], own, cache, window, scale))
    return torch.cat(mixed)


def _attend(rotated: Tensor, batch: Batch, cache: LayerCache, window: int | None, scale: float) -> Tensor:
    """In prefill, of one sequence."""
    _, kv_heads, _, head_dim = cache.keys.shape
    q = rotated[:, : -kv_heads * head_dim].float().unflatten(1, (kv_heads, -1, head_dim))
    ends = [position + 1 for position in batch.positions.tolist()]
    keys, values = (_gather(pages, batch.tables[:, : -(-max(ends) // PAGE)]) for pages in cache[:2])
    softmax = partial(torch.softmax, dim=2) if cache.scales is None else fp8_softmax
    if cache.scales is not None:
        q_scales, k_scales, v_scales = cache.scales[:, :, None, None]
        q, keys, values = cache_codes(q, q_scales).float() * q_scales, keys * k_scales, values * v_scales
    q = q * scale
    if batch.sequences:
        end = ends[-1]
        values[:, :, : max(0, ends[0] - (window or end))] = 0  # pages that the window has left hold anything
        scores = q.transpose(0, 1).flatten(1, 2) @ keys[0, :, :end].mT  # [kv_heads, rows × group, end]
        age = batch.positions.repeat_interleave(q.shape[2])[:, None] - torch.arange(end, device=q.device)
        weights = softmax(scores.masked_fill_((age < 0) | (age >= (window or end)), -torch.inf))
        return (weights @ values[0, :, :end]).view(kv_heads, len(q), -1).transpose(0, 1).flatten(1).bfloat16()
    mixed = []
    for own_q, own_keys, own_values, end in zip(q, keys.mT, values, ends, strict=True):
        seen = slice(max(0, end - (window or end)), end)
        mixed.append(softmax(own_q.bmm(own_keys[:, :, seen])).bmm(own_values[:, seen]))
    return torch.stack(mixed).flatten(1).bfloat16()


def _by_row(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.stack([function(row) for row in x])


def activate(gate_up: Tensor, activation: str) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return (_by_row(_ACTIVATIONS[activation], gate) * up).bfloat16()


def route(scores: Tensor, rule: Routing) -> Route:
    chosen, normalized, gains = rule
    ranked, experts = scores.sort(dim=1, descending=True, stable=True)  # a NaN comes first
    experts = experts[:, :chosen]
    weights = _by_row(partial(torch.softmax, dim=0), ranked[:, :chosen] if normalized else ranked)[:, :chosen]
    return Route(experts.int(), weights if gains is None else weights * gains[experts])


def combine(products: Tensor, route: Route) -> Tensor:
    terms = products.unflatten(0, route.weights.shape) * route.weights[:, :, None]
    return reduce(torch.add, terms.unbind(1))


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    return torch.where(logits.isfinite(), cap * _by_row(torch.tanh, logits / cap), logits)


def argmax(logits: Tensor, out: Tensor | None = None) -> Tensor:
    tokens = torch.where(logits.isfinite().all(1), logits.argmax(1), NOT_FINITE)
    return tokens if out is None else out.copy_(tokens)
