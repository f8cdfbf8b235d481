"""Loads a parameter into memory without upcasting it: as it is stored, or in a policy's format."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import reduce
from operator import itemgetter
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from gates.engines.transformers.lazy import LazyTensor, Part, Source, in_fp32
from gates.formats.base import Weight
from gates.formats.bf16 import Bf16, Dequantized
from gates.formats.encoded import Encoded
from gates.formats.plugin import Plugged
from gates.formats.registry import AS_STORED, find_format

P = TypeVar("P", bound=Part)
Join = Callable[[list[Tensor]], Tensor]
_ALONE = itemgetter(0)


@dataclass(frozen=True, eq=False)
class CompactMatrix:
    """A matrix, or another tensor that is upcast to fp32 in one piece, held as codes or 16-bit values."""

    parts: tuple[Part, ...]
    join: Join = _ALONE
    """The parts' values -> the matrix, as transformers lays it out."""

    @property
    def plain(self) -> Tensor | None:
        """The stored tensor, if the matrix is just that tensor, with no codes and nothing to join."""
        return self.parts[0] if self.join is _ALONE and isinstance(self.parts[0], Tensor) else None

    def upcast(self, device: torch.device) -> Tensor:
        """The values in fp32. The parts are moved to the device first, while they are small."""
        return self.join([in_fp32(moved(part, device)) for part in self.parts])

    def then(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, join=lambda values: change(self.join(values)))

    def to(self, device: torch.device) -> Self:
        return replace(self, parts=tuple(moved(part, device) for part in self.parts))


class LoadPlan(NamedTuple):
    """How to load a parameter. Engines with the same plan share it."""

    stacked: bool
    rounded: bool
    """Plain values are rounded to bf16, which is what `bf16` means for a checkpoint in fp16 or fp32."""
    format: str = AS_STORED
    transposed: bool = False
    """Stored as [in, out]. A format's blocks run along the input."""

    def estimate(self, lazy: LazyTensor) -> int:
        """The bytes that the parameter will take, known before it is read."""
        if self.format != AS_STORED:
            format = find_format(self.format)
            return round(lazy.numel() * (format.bits if format.has_kernel else 32) / 8)
        sources = lazy.sources()
        if self.rounded and not any(source.coded for source in sources):
            return torch.bfloat16.itemsize * lazy.numel()
        return sum(source.nbytes for source in sources)


@dataclass(eq=False)
class LoadedWeight:
    """A parameter: one matrix, or one for each expert."""

    matrices: list[CompactMatrix]
    stored_formats: set[str]
    """The formats of the checkpoint's codes that it holds, or was quantized from."""

    @property
    def parts(self) -> Iterator[Part]:
        return (part for matrix in self.matrices for part in matrix.parts)


def load_weight(lazy: LazyTensor, plan: LoadPlan, device: torch.device, home: torch.device) -> LoadedWeight:
    """Each matrix is read and quantized on `device`, and is then kept on `home`."""
    loaded = LoadedWeight([], set())
    for matrix in _stored(lazy, plan, device):
        loaded.stored_formats.update(part.label for part in matrix.parts if isinstance(part, Weight))
        if plan.format != AS_STORED:
            values = matrix.upcast(device)
            weight = find_format(plan.format).quantize((values.T if plan.transposed else values).contiguous())
            matrix = CompactMatrix((weight,), _transposed) if plan.transposed else CompactMatrix((weight,))
        loaded.matrices.append(matrix.to(home))
    return loaded


def moved(part: P, device: torch.device) -> P:
    if isinstance(part, Tensor):
        return part.to(device)  # type: ignore[return-value]
    if isinstance(part, Encoded):
        return replace(part, tensors={name: each.to(device) for name, each in part.tensors.items()})  # type: ignore[return-value]
    return replace(part, **{name: moved(each, device) for name, each in _members(part).items()})  # type: ignore[type-var]


def bytes_held(parts: Iterable[Part]) -> int:
    """The memory that the parts take. Storage that several share counts once."""
    storages = (tensor.untyped_storage() for part in parts for tensor in _tensors(part))
    return sum({(each.device, each.data_ptr()): each.nbytes() for each in storages}.values())


def excess_bytes(part: Part) -> int:
    """The bytes held beyond the format's size, by a user's format or by codes that were dequantized."""
    return part.values.nbytes - part.stored_bytes if isinstance(part, Dequantized | Plugged) else 0


def _members(weight: Weight) -> dict[str, Part]:
    if isinstance(weight, Encoded):
        return dict(weight.tensors)
    values = {field.name: getattr(weight, field.name) for field in fields(weight)}
    return {name: value for name, value in values.items() if isinstance(value, Part)}


def _tensors(part: Part) -> list[Tensor]:
    if isinstance(part, Tensor):
        return [part]
    return [tensor for member in _members(part).values() for tensor in _tensors(member)]


def _transposed(values: list[Tensor]) -> Tensor:
    return values[0].T.contiguous()


def _stored(lazy: LazyTensor, plan: LoadPlan, device: torch.device) -> Iterable[CompactMatrix]:
    if experts := lazy.experts() if plan.stacked else [lazy]:
        return (_read(each, plan.rounded, device) for each in experts)
    whole = _read(lazy, plan.rounded, device)
    if whole.plain is not None:
        return (CompactMatrix((values.clone(),)) for values in whole.plain)
    return (whole.then(itemgetter(index)) for index in range(len(lazy)))


def _read(lazy: LazyTensor, rounded: bool, device: torch.device) -> CompactMatrix:
    sources = lazy.sources()
    read = (source.read(device) for source in sources)
    parts = [part.values if type(part) is Bf16 else part for part in read]
    matrix = CompactMatrix(
        tuple(parts), lambda values: lazy.computed(dict(zip(sources, values, strict=True)))
    )
    plain = [part for part in parts if isinstance(part, Tensor)]
    if len(plain) < len(parts):
        return matrix
    values = plain[0] if isinstance(lazy.origin, Source) else matrix.upcast(device)
    if rounded:
        return CompactMatrix((values.bfloat16(),))
    narrow = values.to(reduce(torch.promote_types, (part.dtype for part in plain)))
    return CompactMatrix((narrow if narrow is values or torch.equal(narrow, values) else values,))
