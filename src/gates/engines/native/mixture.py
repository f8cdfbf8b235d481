"""A layer's experts as the decoder sees them: bf16 rows and their scores in, fp32 rows out."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from gates.engines.native.ops import Ops
from gates.engines.native.stacks import Stack
from gates.engines.protocols import Placement
from gates.kernels.contract import Route, Routing


@dataclass
class ExpertLinear:
    """One role of the experts."""

    rounds: ClassVar[bool] = False
    stack: Stack
    invariant: bool
    placement: Placement

    def __call__(self, x: Tensor, route: Route) -> Tensor:
        self.placement.calls += 1
        return self.stack.multiply(x, route) if self.invariant else self.stack.vendor(x, route)

    def gated(self, x: Tensor, route: Route, ops: Ops, activation: str) -> Tensor:
        """`activate` of the product."""
        if not self.rounds and (fused := self.stack.multiply_gated(x, route)) is not None:
            self.placement.calls += 1
            return fused
        return ops.activate(self(x, route), activation)


def mix(
    gate_up: ExpertLinear,
    down: ExpertLinear,
    x: Tensor,
    scores: Tensor,
    rule: Routing,
    ops: Ops,
    activation: str,
) -> tuple[Tensor, Route]:
    """The weighted sum of each row's experts, and the route that `scores` give."""
    single = len(x) == 1 and not gate_up.rounds and not down.rounds
    if single and (fused := gate_up.stack.mix_single(down.stack, x, scores, rule)):
        gate_up.placement.calls += 1
        down.placement.calls += 1
        return fused
    route = ops.route(scores, rule)
    return ops.combine(down(gate_up.gated(x, route, ops, activation), route), route), route
