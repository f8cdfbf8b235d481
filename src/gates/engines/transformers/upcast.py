"""A parameter that transformers takes for fp32, and that is upcast only while it is used."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gates.common.errors import InputError
from gates.engines.transformers.loaded import CompactMatrix
from gates.formats.inputs import UNROUNDED, InputScheme

# Each takes its input and then the weight, which is the argument with this index.
_PRODUCTS = {
    **dict.fromkeys((F.linear, torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__), 1),
    torch.addmm: 2,
}


@dataclass
class WeightUse:
    """A weight as one module uses it."""

    place: str
    """The module and the model, for messages."""
    matrices: Sequence[CompactMatrix]
    stacked: bool = False
    schemes: Sequence[InputScheme] = (UNROUNDED,)
    """How its products' inputs are rounded: one for all of it, or one for each expert."""
    visit: Callable[[Tensor], Tensor] | None = None
    """A breakpoint after its product."""

    def of_expert(self, index: int) -> "WeightUse":
        scheme = self.schemes[index if len(self.schemes) > 1 else 0]
        return replace(self, matrices=[self.matrices[index]], stacked=False, schemes=[scheme])


class UpcastTensor(Tensor):
    """Each operation gets the very fp32 values that an fp32 model would hold, and so gives the same bits.

    Of a stack, only the expert that is multiplied is upcast, and of an embedding only the rows asked for.
    """

    use: WeightUse

    def __new__(cls, use: WeightUse, shape: Sequence[int], device: torch.device) -> "UpcastTensor":
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=device)
        weight.use = use
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"UpcastTensor({self.use.place})"

    def upcast(self) -> Tensor:
        values = [matrix.upcast(self.device) for matrix in self.use.matrices]
        return torch.stack(values) if self.use.stacked else values[0]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            kwargs, at = kwargs or {}, _PRODUCTS.get(func, len(args))
            if at < len(args) and isinstance(args[at], cls):
                return args[at]._product(func, args[: at - 1], args[at - 1], args[at + 1 :], kwargs)
            if func is Tensor.__getitem__ and isinstance(args[0], cls) and args[0]._picks_expert(args[1]):
                return args[0]._expert(operator.index(args[1]))
            if func is F.embedding and (table := args[1].use.matrices[0].plain) is not None:
                rows = func(args[0].to(table.device), table, *args[2:], **kwargs)
                return rows.to(args[1].device).float()
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Whatever else a family does with a weight."""
        if func is torch.ops.aten.detach.default:
            return cls(args[0].use, args[0].shape, args[0].device)
        if func._schema.is_mutable and isinstance(args[0], cls):
            # RWKV rescales weights in place. The other side holds the same ones, so it is done at each use.
            use, change = args[0].use, lambda values: func(values.clone(), *args[1:], **kwargs or {})
            use.matrices = [matrix.then(change) for matrix in use.matrices]
            return args[0]
        values, kwargs = tree_map_only(cls, cls._unrounded, (args, kwargs or {}))
        return func(*values, **kwargs)

    def _picks_expert(self, index: object) -> bool:
        single = isinstance(index, Tensor) and index.ndim == 0 and index.dtype != torch.bool
        return self.use.stacked and (single or type(index) is int)

    def _expert(self, index: int) -> "UpcastTensor":
        return UpcastTensor(self.use.of_expert(index), self.shape[1:], self.device)

    def _product(self, func: Any, before: Any, x: Tensor, after: Any, kwargs: Any) -> Tensor:
        if self.use.stacked:  # Llama 4 multiplies by all experts at once.
            rows = x.expand(len(self), -1, -1).split(1)
            experts = map(self._expert, range(len(self)))
            pairs = zip(rows, experts, strict=True)
            return torch.cat([func(each.use.schemes[0].round(x), each.upcast()[None]) for x, each in pairs])
        product = func(*before, self.use.schemes[0].round(x), self.upcast(), *after, **kwargs)
        return self.use.visit(product) if self.use.visit else product

    def _unrounded(self) -> Tensor:
        if set(self.use.schemes) != {UNROUNDED}:
            raise InputError(
                f"The inputs of {self.use.place} cannot be rounded, the way transformers multiplies them. "
                "To judge the weights alone, set activations=bf16 on that side."
            )
        return self.upcast()
