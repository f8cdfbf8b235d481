"""Random values from an integer hash of a name and of each position.

torch's generators give other numbers on CUDA than on the CPU, and two sides may be on different devices.
"""

import hashlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

STD = 0.02
_UNIT = STD * math.sqrt(3) / 0x10000
_LOW_32 = 0xFFFFFFFF
_PIECE = 1 << 16  # The int64 temporaries stay in the cache.


def bell(name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Nearly normal bf16 values: each is the sum of four uniform ones."""
    seed, values = _seed(name), torch.empty(shape, dtype=torch.bfloat16, device=device)
    if device.type == "cuda":
        from gates.kernels.noise import fill_bell

        fill_bell(values, seed, _UNIT)
        return values
    for piece, first in _hashes(values, seed):
        second = _mix(first + seed)
        total = (first & 0xFFFF) + (first >> 16) + (second & 0xFFFF) + (second >> 16) - 2 * 0xFFFF
        piece.copy_(total.float() * _UNIT)
    return values


def uniform_bytes(name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    count = math.prod(shape)
    words = torch.empty(-(-count // 4), dtype=torch.int32, device=device)
    if device.type == "cuda":
        from gates.kernels.noise import fill_words

        fill_words(words, _seed(name))
    else:
        for piece, hashes in _hashes(words, _seed(name)):
            piece.copy_(hashes)  # keeps the low 32 bits
    return words.view(torch.uint8)[:count].view(shape)


def _seed(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:4], "little")


def _hashes(out: Tensor, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each piece of `out`, with the hashes of its positions."""
    for start in range(0, out.numel(), _PIECE):
        piece = out.view(-1)[start : start + _PIECE]
        yield piece, _mix(torch.arange(start, start + len(piece), device=out.device) * 0x61C88647 + seed)


def _mix(values: Tensor) -> Tensor:
    """Scramble the low 32 bits. The factors are below 2^31, so that no product overflows."""
    values = values & _LOW_32
    for factor in (0x21F0AAAD, 0x735A2D97):
        values ^= values >> 16
        values.mul_(factor).bitwise_and_(_LOW_32)
    return values ^ (values >> 15)
