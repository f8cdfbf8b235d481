"""What a checkpoint's tensors must be: those that its config calls for, and finite."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gates.common.errors import InputError

FLOATS = ("BF16", "F16", "F32")
_REMEDY = "The config and the weights do not belong together: download or export the checkpoint again."


class Expected(NamedTuple):
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]


class TensorHeader(Protocol):
    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


def require_tensors(
    expected: Mapping[str, Expected], stored: Mapping[str, TensorHeader], unused: Collection[str], source: str
) -> None:
    """An unknown tensor is refused too: the model that it belongs to computes something that we would not."""
    for name, (dtypes, shapes) in expected.items():
        if name not in stored:
            raise InputError(f"{source} lacks the tensor {name}. {_REMEDY}")
        if stored[name].dtype not in dtypes:
            raise InputError(
                f"{name} in {source} is stored as {stored[name].dtype}, but its config calls for "
                f"{' or '.join(dtypes)}. {_REMEDY}"
            )
        if stored[name].shape not in shapes:
            raise InputError(
                f"{name} in {source} has the shape {list(stored[name].shape)}, but its config calls for "
                f"{list(shapes[0])}. {_REMEDY}"
            )
    if extra := sorted(stored.keys() - expected.keys() - set(unused)):
        more = f" and {len(extra) - 1} more" if len(extra) > 1 else ""
        raise InputError(
            f"{source} holds the tensor {extra[0]}{more}, for which its config has no place. "
            "Either the layout is not supported, or the config belongs to other weights: export it again."
        )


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
