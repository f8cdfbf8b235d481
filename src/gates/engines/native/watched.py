"""A decoder that also reports values without a breakpoint: inside experts, and before a layer's scalar."""

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from gates.engines.native.decoder import Decoder, Pass
from gates.engines.native.mixture import ExpertLinear
from gates.engines.protocols import See
from gates.kernels.contract import Route


def watched(decoder: Decoder, see: See) -> Decoder:
    """A copy of `decoder` that calls `see` with those values. It shares every weight."""
    layers = list(decoder.layers)
    for index, layer in enumerate(layers):
        if layer.expert_gate_up and layer.expert_down:
            gate_up, down = (
                _WatchedExperts(each.stack, each.invariant, each.placement, each, see)
                for each in (layer.expert_gate_up, layer.expert_down)
            )
            layers[index] = replace(layer, expert_gate_up=gate_up, expert_down=down)
    return _WatchedDecoder(**vars(replace(decoder, layers=layers)), see=see)


@dataclass
class _WatchedExperts(ExpertLinear):
    rounds: ClassVar[bool] = True  # so that no kernel fuses its product with the next step
    inner: ExpertLinear
    see: See

    def __call__(self, x: Tensor, route: Route) -> Tensor:
        role, layer = self.placement.role, self.placement.layer
        self.see(f"the input of {role}", layer, x)
        self.see(role, layer, product := self.inner(x, route))
        return product


@dataclass(kw_only=True)
class _WatchedDecoder(Decoder):
    see: See

    def hidden(self, run: Pass) -> tuple[Tensor, Tensor | None]:
        tap = run.tap

        def also(op: str, layer: int | None, output: Tensor) -> Tensor:
            scale = None if layer is None else self.layers[layer].layer_scale
            if layer is not None and scale is not None and op == "layer_output":
                self.see("the sum before the layer's scalar", layer, output / scale)
            return tap(op, layer, output) if tap else output

        run.tap = also
        return super().hidden(run)
