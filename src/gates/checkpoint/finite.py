"""Refuses weights that hold a NaN or an infinity."""

import torch
from torch import Tensor

from gates.common.errors import InputError


def require_finite(tensor: Tensor, name: str, source: str) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    if tensor.dtype == torch.float8_e4m3fn:
        # E4M3 has no infinity, and one NaN of each sign.
        finite = (tensor.view(torch.uint8) & 0x7F).max() < 0x7F
    else:
        # A NaN reaches both ends, and this needs no mask as large as the tensor.
        finite = torch.stack(torch.aminmax(tensor)).isfinite().all()
    if not finite:
        raise InputError(
            f"{name} in {source} holds a NaN or an infinity. Download or export the checkpoint again."
        )
    return tensor
