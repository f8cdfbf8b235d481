"""A format from outside the package: six-bit integers, with an fp16 scale for each 32 weights.

PYTHONPATH=examples gates policy=examples/int6_mlp.yaml gate=quality
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import gates

GROUP = 32
LARGEST = 31


class Int6(gates.Format):
    bits = 6 + 16 / GROUP
    error = 0.08

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        groups = F.pad(weight, (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
        # The floor is fp16's smallest number, so that a group of zeros is not divided by 0.
        scales = (groups.abs().amax(2, keepdim=True) / LARGEST).clamp(min=2**-24).half()
        codes = ((groups / scales).round().clamp(-LARGEST, LARGEST) + LARGEST).to(torch.uint8)
        # The size is that of the tensors returned, so four codes go into three bytes.
        first, second, third, spare = codes.chunk(4, dim=2)
        packed = (first | spare << 6, second | spare >> 2 << 6, third | spare >> 4 << 6)
        return {"codes": torch.cat(packed, dim=2), "scales": scales}

    def dequantize(self, stored: dict[str, Tensor], shape: tuple[int, int]) -> Tensor:
        first, second, third = (stored["codes"] >> 6).chunk(3, dim=2)
        codes = torch.cat((stored["codes"] & 63, first | second << 2 | third << 4), dim=2)
        return ((codes.float() - LARGEST) * stored["scales"]).flatten(1)[:, : shape[1]]
