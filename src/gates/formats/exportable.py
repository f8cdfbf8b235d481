"""Weights whose scales reach vLLM unchanged through a compressed-tensors checkpoint.

vLLM gives a fused NVFP4 matrix one global scale, stored as a divisor, and weight-only FP8 bf16 scales.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gates.common.hashing import digest
from gates.formats.base import BLOCK, Weight, slabs, spread, to_e4m3
from gates.formats.inputs import InputScheme
from gates.formats.nvfp4 import Nvfp4
from gates.formats.registry import AS_STORED
from gates.formats.row_fp8 import RowFp8
from gates.formats.tile_fp8 import TileFp8

_SMALLEST_BF16 = torch.finfo(torch.bfloat16).tiny


def depends_on_export(format: str, stored: Sequence[str]) -> bool:
    """Whether an export changes the scales of a matrix in `format`. `stored` has its parts' formats."""
    if format == AS_STORED:
        return Nvfp4.name in stored
    return format in (Nvfp4.name, RowFp8.name, TileFp8.name)


def quantize_for_export(format: type[Weight], parts: Sequence[Tensor]) -> list[list[Weight]]:
    """The parts of one fused matrix, each in slabs."""
    if format is Nvfp4:
        amax = torch.stack([slab.abs().max() for part in parts for slab in slabs(part)]).max()
        return [[settled(Nvfp4.quantize_within(slab, amax)) for slab in slabs(part)] for part in parts]
    if format is RowFp8 or format is TileFp8:
        return [[_with_bf16_scales(format, slab) for slab in slabs(part)] for part in parts]
    return [list(format.quantize_slabs(part)) for part in parts]


def settled(weight: Weight) -> Weight:
    """With an NVFP4 global scale that is a reciprocal, since such a one survives two more."""
    if not isinstance(weight, Nvfp4):
        return weight
    return replace(
        weight, tensor_scale=weight.tensor_scale.cpu().reciprocal().reciprocal().to(weight.codes.device)
    )


def settled_inputs(inputs: InputScheme) -> InputScheme:
    """With an NVFP4 global scale that an fp32 divisor gives."""
    if inputs.name != Nvfp4.name or inputs.scale is None:
        return inputs
    return replace(inputs, scale=1 / torch.tensor(1 / inputs.scale).item())


def _with_bf16_scales(format: Any, slab: Tensor) -> Weight:
    steps = scales = format.quantize(slab).scales.clamp(min=_SMALLEST_BF16).bfloat16().float()
    if format is TileFp8:
        steps = spread(scales.repeat_interleave(BLOCK, dim=0)[: len(slab)], slab.shape[1])
    return format(to_e4m3(slab / steps), scales)


def joined(part: Sequence[Weight]) -> Weight:
    """Slabs as one matrix on the CPU."""
    tensors = {
        name: torch.cat([getattr(slab, name).cpu() for slab in part]) if value.ndim else value.cpu()
        for name, value in vars(part[0]).items()
        if isinstance(value, Tensor)
    }
    return replace(part[0], **tensors)


def codes_digest(part: Sequence[Weight]) -> str:
    """A hash of a matrix's codes and scales, however it is cut into slabs."""
    hashes: dict[str, Any] = defaultdict(hashlib.sha256)
    for slab in part:
        for name, value in vars(slab).items():
            if isinstance(value, Tensor) and (value.ndim or slab is part[0]):
                hashes[f"{name} {value.dtype}"].update(value.flatten().view(torch.uint8).cpu().numpy())
    return digest([part[0].name, {name: each.hexdigest() for name, each in hashes.items()}])
