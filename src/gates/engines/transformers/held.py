"""Weights at their own size: as they are stored, or in a policy's format."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import reduce
from operator import itemgetter
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from gates.engines.transformers.unread import Part, Source, Unread, in_fp32
from gates.formats.base import Weight
from gates.formats.bf16 import Bf16, Dequantized
from gates.formats.encoded import Encoded
from gates.formats.plugin import Plugged
from gates.formats.registry import AS_STORED, find_format

P = TypeVar("P", bound=Part)
Join = Callable[[list[Tensor]], Tensor]
_ALONE = itemgetter(0)


@dataclass(frozen=True, eq=False)
class Matrix:
    """Or any other tensor that is widened at once."""

    parts: tuple[Part, ...]
    join: Join = _ALONE
    """The parts' values -> the matrix, as transformers lays it out."""

    @property
    def plain(self) -> Tensor | None:
        """Its values, where it is no more than that."""
        return self.parts[0] if self.join is _ALONE and isinstance(self.parts[0], Tensor) else None

    def widen(self, device: torch.device) -> Tensor:
        """In fp32. It travels to the device at its own size."""
        return self.join([in_fp32(moved(part, device)) for part in self.parts])

    def then(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, join=lambda values: change(self.join(values)))

    def to(self, device: torch.device) -> Self:
        return replace(self, parts=tuple(moved(part, device) for part in self.parts))


class Recipe(NamedTuple):
    """All that decides how a parameter is held."""

    stacked: bool
    rounded: bool
    """Plain values are rounded to bf16, which is what `bf16` means for a checkpoint in fp16 or fp32."""
    format: str = AS_STORED
    transposed: bool = False
    """Stored as [in, out]. A format's blocks run along the input."""

    def estimate(self, unread: Unread) -> int:
        """Its bytes, known before it is read."""
        if self.format != AS_STORED:
            format = find_format(self.format)
            return round(unread.numel() * (format.bits if format.has_kernel else 32) / 8)
        sources = unread.sources()
        if self.rounded and not any(source.coded for source in sources):
            return torch.bfloat16.itemsize * unread.numel()
        return sum(source.nbytes for source in sources)


@dataclass(eq=False)
class Held:
    """A parameter: one matrix, or one for each expert."""

    matrices: list[Matrix]
    stored_formats: set[str]
    """Those of the checkpoint's codes that it holds, or was made from."""

    @property
    def parts(self) -> Iterator[Part]:
        return (part for matrix in self.matrices for part in matrix.parts)


def hold(unread: Unread, recipe: Recipe, device: torch.device, home: torch.device) -> Held:
    """Each matrix is read and quantized on `device`, and is then kept on `home`."""
    held = Held([], set())
    for matrix in _stored(unread, recipe, device):
        held.stored_formats.update(part.label for part in matrix.parts if isinstance(part, Weight))
        if recipe.format != AS_STORED:
            values = matrix.widen(device)
            weight = find_format(recipe.format).quantize(
                (values.T if recipe.transposed else values).contiguous()
            )
            matrix = Matrix((weight,), _transposed) if recipe.transposed else Matrix((weight,))
        held.matrices.append(matrix.to(home))
    return held


def moved(part: P, device: torch.device) -> P:
    if isinstance(part, Tensor):
        return part.to(device)  # type: ignore[return-value]
    if isinstance(part, Encoded):
        return replace(part, tensors={name: each.to(device) for name, each in part.tensors.items()})  # type: ignore[return-value]
    return replace(part, **{name: moved(each, device) for name, each in _members(part).items()})  # type: ignore[type-var]


def bytes_held(parts: Iterable[Part]) -> int:
    """The memory behind them. What several share counts once."""
    storages = (tensor.untyped_storage() for part in parts for tensor in _tensors(part))
    return sum({(each.device, each.data_ptr()): each.nbytes() for each in storages}.values())


def excess_bytes(part: Part) -> int:
    """What is held beyond its format's size: of a user's format, and of codes that are decoded when read."""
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


def _stored(unread: Unread, recipe: Recipe, device: torch.device) -> Iterable[Matrix]:
    if experts := unread.experts() if recipe.stacked else [unread]:
        return (_read(each, recipe.rounded, device) for each in experts)
    whole = _read(unread, recipe.rounded, device)
    if whole.plain is not None:
        return (Matrix((values.clone(),)) for values in whole.plain)
    return (whole.then(itemgetter(index)) for index in range(len(unread)))


def _read(unread: Unread, rounded: bool, device: torch.device) -> Matrix:
    sources = unread.sources()
    read = (source.read(device) for source in sources)
    parts = [part.values if type(part) is Bf16 else part for part in read]
    matrix = Matrix(tuple(parts), lambda values: unread.computed(dict(zip(sources, values, strict=True))))
    plain = [part for part in parts if isinstance(part, Tensor)]
    if len(plain) < len(parts):
        return matrix
    values = plain[0] if isinstance(unread.origin, Source) else matrix.widen(device)
    if rounded:
        return Matrix((values.bfloat16(),))
    narrow = values.to(reduce(torch.promote_types, (part.dtype for part in plain)))
    return Matrix((narrow if narrow is values or torch.equal(narrow, values) else values,))
