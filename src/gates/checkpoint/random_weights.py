"""A model's shape with seeded random weights, for timing without a download."""

import hashlib
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gates.checkpoint.architecture import describe, matrix_shapes, vector_sizes
from gates.checkpoint.base import Checkpoint
from gates.checkpoint.spec import EMBEDDING, HEAD
from gates.checkpoint.tokenizer import token_ids
from gates.common.hashing import digest
from gates.formats.base import Weight
from gates.formats.bf16 import Bf16

_VERSION = 1
"""Part of the fingerprint: raise it when the same config gives other weights."""
_LOW_32 = 0xFFFFFFFF
_STD = 0.02


class RandomCheckpoint(Checkpoint):
    """Each tensor depends on its name and shape alone, and has the same bits on every device."""

    random = True
    notes = ("The weights are random: speeds and sizes hold, but the verdict is about no real model.",)

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self.name = name
        self.fingerprint = partial(digest, [_VERSION, dict(config)])
        self.tokenizer = lambda: None
        self.spec, self.context = describe(config, "model.random")
        self.vocab_size, self.layer_count = self.spec.vocab_size, self.spec.layers
        self.end_tokens = token_ids(config.get("eos_token_id"), "model.random")
        self._matrices, self._vectors = matrix_shapes(self.spec), vector_sizes(self.spec)

    def matrix(self, module: str, device: torch.device) -> Weight:
        module = EMBEDDING if module == HEAD and self.spec.tied_head else module
        return Bf16(_bell(module, self._matrices[module], device))

    def vector(self, name: str, device: torch.device) -> Tensor:
        noise = _bell(name, (self._vectors[name],), device).float()
        return noise if name.endswith(".bias") else 1 + noise


def _bell(name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Nearly normal bf16 values: the sum of four uniform ones, from an integer hash of each position.

    torch's generators give other numbers on CUDA than on the CPU, and two sides may be on different devices.
    """
    seed = int.from_bytes(hashlib.sha256(name.encode()).digest()[:4], "little")
    values = torch.empty(math.prod(shape), dtype=torch.bfloat16, device=device)
    step = 1 << 16 if device.type == "cpu" else 1 << 22  # The int64 temporaries stay in the cache.
    for start in range(0, len(values), step):
        piece = values[start : start + step]
        first = _mix(torch.arange(start, start + len(piece), device=device) * 0x61C88647 + seed)
        second = _mix(first + seed)
        total = (first & 0xFFFF) + (first >> 16) + (second & 0xFFFF) + (second >> 16) - 2 * 0xFFFF
        piece.copy_(total.float() * (_STD * math.sqrt(3) / 0x10000))
    return values.view(shape)


def _mix(values: Tensor) -> Tensor:
    """Scramble the low 32 bits. The factors are below 2^31, so that no product overflows."""
    values = values & _LOW_32
    for factor in (0x21F0AAAD, 0x735A2D97):
        values ^= values >> 16
        values.mul_(factor).bitwise_and_(_LOW_32)
    return values ^ (values >> 15)
