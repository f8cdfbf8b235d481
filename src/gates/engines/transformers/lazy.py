"""Lazy tensors for a checkpoint's matrices, which transformers places without reading them.

While it loads, it renames, joins, stacks and transposes tensors, by rules of each family. A lazy tensor
records those steps, so that they can be done later for one matrix at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gates.formats.base import Weight

_aten = torch.ops.aten
_SAME_VALUES = (_aten.alias.default, _aten.detach.default, _aten.clone.default)

Part = Weight | Tensor
"""Codes with their scales, or plain values in the type that they are stored in."""


@dataclass(frozen=True, eq=False)
class Source:
    """Reads one stored tensor or quantized matrix."""

    read: Callable[[torch.device], Part]
    nbytes: int
    """About what `read` gives."""
    coded: bool = False


class _Step(NamedTuple):
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: int | None = None
    """Which one, where `func` gives several."""


class LazyTensor(Tensor):
    """It passes for an fp32 tensor on the CPU, and has no memory."""

    origin: Source | _Step

    def __new__(cls, origin: Source | _Step, shape: Sequence[int]) -> "LazyTensor":
        lazy = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=torch.device("cpu"))
        lazy.origin = origin
        return lazy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in _SAME_VALUES:
            return cls(args[0].origin, args[0].shape)
        if torch.Tag.data_dependent_output in func.tags:  # such as whether a head equals the embedding
            args, kwargs = tree_map_only(cls, cls.read, (args, kwargs))
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            raise NotImplementedError(f"transformers applies {func} to a weight while it loads")
        empty = tree_map_only(Tensor, _shape_alone, (args, kwargs))
        result = func(*empty[0], **empty[1])
        if isinstance(result, Tensor):
            return cls(_Step(func, args, kwargs), result.shape)
        return [cls(_Step(func, args, kwargs, index), each.shape) for index, each in enumerate(result)]

    def sources(self) -> list[Source]:
        if isinstance(self.origin, Source):
            return [self.origin]
        inputs = (each for each in tree_leaves(self.origin.args) if isinstance(each, LazyTensor))
        return list(dict.fromkeys(source for each in inputs for source in each.sources()))

    def computed(self, values: Mapping[Source, Tensor]) -> Tensor:
        """Replays the recorded steps on the values of the sources."""
        if isinstance(self.origin, Source):
            return values[self.origin]
        func, args, kwargs, index = self.origin
        result = func(*tree_map_only(LazyTensor, lambda each: each.computed(values), args), **kwargs)
        return (result if index is None else result[index]).contiguous()

    def read(self) -> Tensor:
        """All of it, in fp32 on the CPU."""
        return self.computed({source: in_fp32(source.read(self.device)) for source in self.sources()})

    def experts(self) -> list["LazyTensor"] | None:
        """A stack's matrices, one for each expert. None where the recorded steps mix the experts."""
        if isinstance(self.origin, Source):
            return None
        func, (inputs, *rest), _, _ = self.origin
        if func is _aten.stack.default and not any(rest):
            return list(inputs)
        axes = [axis % 3 - 1 for axis in rest] if func in (_aten.cat.default, _aten.transpose.int) else []
        if not axes or -1 in axes:
            return None
        stacks = [each.experts() for each in (inputs if func is _aten.cat.default else [inputs])]
        if None in stacks:
            return None
        by_expert = [
            list(each) if func is _aten.cat.default else each[0] for each in zip(*stacks, strict=True)
        ]
        return [LazyTensor(_Step(func, (each, *axes), {}), self.shape[1:]) for each in by_expert]


def in_fp32(part: Part) -> Tensor:
    return part.float() if isinstance(part, Tensor) else part.dequantize()


def _shape_alone(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
