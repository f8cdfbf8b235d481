"""`Ops` in plain torch: the CPU path, and the reference for the kernels.

Torch's vector code and its scalar tail round some functions differently, so a value's bits could depend on
where its row lies in memory. Those steps run one row at a time.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gates.engine.interface import NOT_FINITE
from gates.kernels.layout import PAGE, Batch, LayerCache, Rotation


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    if update is not None:
        residual = residual + update
    return residual, _rms_norm(residual, weight, eps).bfloat16()


def store(pages: Tensor, batch: Batch, rows: Tensor) -> None:
    """Write [rows, kv_heads × head_dim] into one layer's keys or values."""
    positions = batch.positions.long()
    page = batch.tables.expand(len(positions), -1).gather(1, positions[:, None] // PAGE).flatten()
    pages[page, :, positions % PAGE] = rows.reshape(len(positions), pages.shape[1], -1).to(pages.dtype)


def rope_store(qkv: Tensor, rotation: Rotation, batch: Batch, cache: LayerCache) -> Tensor:
    _, kv_heads, _, head_dim = cache.keys.shape
    heads = qkv.unflatten(1, (-1, head_dim))
    q, k, v = heads.split((heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads), dim=1)
    if rotation.q_norm is not None and rotation.k_norm is not None:
        q, k = _rms_norm(q, rotation.q_norm, rotation.eps), _rms_norm(k, rotation.k_norm, rotation.eps)
    first, second = torch.cat((q, k), dim=1).chunk(2, dim=2)
    cos, sin = rotation.cos[batch.positions, None], rotation.sin[batch.positions, None]
    rotated = torch.cat((first * cos - second * sin, second * cos + first * sin), dim=2).bfloat16()
    store(cache.keys, batch, rotated[:, -kv_heads:])
    store(cache.values, batch, v)
    return rotated.flatten(1)


def _attend_sequence(q: Tensor, length: int, table: Tensor, cache: LayerCache, window: int | None) -> Tensor:
    """q: [rows, kv_heads, group, head_dim], the last rows of a sequence of `length` tokens."""
    rows, kv_heads, group, head_dim = q.shape
    pages = table[: -(-length // PAGE)]
    keys, values = (part[pages].transpose(0, 1).flatten(1, 2)[:, :length].float() for part in cache)
    scores = q.transpose(0, 1).flatten(1, 2).float() @ keys.mT * head_dim**-0.5  # [kv, rows × group, length]
    if rows > 1 or window is not None:
        seen = torch.arange(length, device=q.device)
        age = seen[-rows:].repeat_interleave(group)[:, None] - seen
        scores = scores.masked_fill((age < 0) | (age >= (window or length)), -torch.inf)
    return (scores.softmax(-1) @ values).view(kv_heads, rows, -1).transpose(0, 1).flatten(1)


def attend(rotated: Tensor, batch: Batch, cache: LayerCache, window: int | None) -> Tensor:
    _, kv_heads, _, head_dim = cache.keys.shape
    q = rotated[:, : -kv_heads * head_dim].unflatten(1, (kv_heads, -1, head_dim))
    lengths = [position + 1 for position in batch.positions.tolist()]
    if batch.prefill:
        return _attend_sequence(q, lengths[-1], batch.tables[0], cache, window).bfloat16()
    sequences = zip(q.split(1), lengths, batch.tables, strict=True)
    return torch.cat([_attend_sequence(*sequence, cache, window) for sequence in sequences]).bfloat16()


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return (torch.stack([F.silu(row) for row in gate]) * up).bfloat16()


def argmax(logits: Tensor, out: Tensor | None = None) -> Tensor:
    tokens = torch.where(logits.isfinite().all(1), logits.argmax(1), NOT_FINITE)
    return tokens if out is None else out.copy_(tokens)
