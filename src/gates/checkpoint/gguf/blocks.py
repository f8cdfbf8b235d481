"""ggml's usual block types in torch, so that a device can hold their bytes. The bits are those of `gguf`.

Each function takes [blocks, its bytes] uint8, and gives each block's values in fp32.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def _half(pairs: Tensor) -> Tensor:
    """[blocks, 2] bytes -> [blocks, 1, 1]."""
    return pairs.flatten().clone().view(torch.float16).float()[:, None, None]


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold as many codes in their lowest `bits`, then as many in the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    return (packed.unflatten(1, (-1, 1, run)) >> shifts & (1 << bits) - 1).flatten(1)


def _groups(codes: Tensor, size: int) -> Tensor:
    return codes.unflatten(1, (-1, size)).float()


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return _groups(_fields(low, 4, 16) | _fields(high, 1, 1) << 4, 32)


def _q4_1(blocks: Tensor) -> Tensor:
    scale, offset, codes = blocks.split([2, 2, 16], 1)
    return _half(scale) * _groups(_fields(codes, 4, 16), 32) + _half(offset)


def _q5_0(blocks: Tensor) -> Tensor:
    scale, high, low = blocks.split([2, 4, 16], 1)
    return _half(scale) * (_five_bits(high, low) - 16)


def _q5_1(blocks: Tensor) -> Tensor:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], 1)
    return _half(scale) * _five_bits(high, low) + _half(offset)


def _q2_k(blocks: Tensor) -> Tensor:
    both, codes, scale, offset = blocks.split([16, 64, 2, 2], 1)
    steps, floors = _half(scale) * _groups(both & 15, 1), _half(offset) * _groups(both >> 4, 1)
    return steps * _groups(_fields(codes, 2, 32), 16) - floors


def _q3_k(blocks: Tensor) -> Tensor:
    high, low, low_steps, high_steps, scale = blocks.split([32, 64, 8, 4, 2], 1)
    steps = _groups(_fields(low_steps, 4, 8) | _fields(high_steps, 2, 4) << 4, 1) - 32
    return _half(scale) * steps * (_groups(_fields(low, 2, 32) | _fields(high, 1, 32) << 2, 16) - 4)


def _with_six_bit_scales(head: Tensor, codes: Tensor) -> Tensor:
    """Eight steps and eight floors. The last four of each take their top bits from the first four's bytes."""
    scale, offset, steps, floors, rest = head.split([2, 2, 4, 4, 4], 1)
    steps = torch.cat((steps & 63, rest & 15 | steps >> 6 << 4), 1)
    floors = torch.cat((floors & 63, rest >> 4 | floors >> 6 << 4), 1)
    return _half(scale) * _groups(steps, 1) * _groups(codes, 32) - _half(offset) * _groups(floors, 1)


def _q4_k(blocks: Tensor) -> Tensor:
    head, codes = blocks.split([16, 128], 1)
    return _with_six_bit_scales(head, _fields(codes, 4, 32))


def _q5_k(blocks: Tensor) -> Tensor:
    head, high, low = blocks.split([16, 32, 128], 1)
    return _with_six_bit_scales(head, _fields(low, 4, 32) | _fields(high, 1, 32) << 4)


def _q6_k(blocks: Tensor) -> Tensor:
    low, high, steps, scale = blocks.split([128, 64, 16, 2], 1)
    codes = _groups(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, 16) - 32
    return _half(scale) * _groups(steps.view(torch.int8), 1) * codes


DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    **{"Q4_1": _q4_1, "Q5_0": _q5_0, "Q5_1": _q5_1},
    **{"Q2_K": _q2_k, "Q3_K": _q3_k, "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k},
}
