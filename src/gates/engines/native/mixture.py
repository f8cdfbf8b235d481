"""One role of a layer's experts as the decoder sees it: bf16 rows and their route in, fp32 rows out."""

from dataclasses import dataclass

from torch import Tensor

from gates.engines.native.ops import Ops
from gates.engines.native.stacks import Stack
from gates.engines.protocols import Placement
from gates.kernels.contract import Route


@dataclass
class ExpertLinear:
    stack: Stack
    invariant: bool
    placement: Placement

    def __call__(self, x: Tensor, route: Route) -> Tensor:
        self.placement.calls += 1
        return self.stack.multiply(x, route) if self.invariant else self.stack.vendor(x, route)

    def gated(self, x: Tensor, route: Route, ops: Ops, activation: str) -> Tensor:
        """`activate` of the product."""
        if self.invariant and (fused := self.stack.multiply_gated(x, route)) is not None:
            self.placement.calls += 1
            return fused
        return ops.activate(self(x, route), activation)
