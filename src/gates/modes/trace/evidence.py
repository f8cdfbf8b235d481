"""A second run of both sides, which keeps the tensors around the suspect ops and times every op.

The first run cannot know which layer to keep, and its times would hold the kernels' compilation.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from gates.modes.trace.aligner import Pairing
from gates.modes.trace.patterns import Pair
from gates.modes.trace.stepper import Output
from gates.results.trace import OpLocation, TracedSide

Key = tuple[str, int | None]


class NotFinite(NamedTuple):
    side: str
    output: Output
    before: Output | None
    """That side's breakpoint before it."""


@dataclass
class Evidence:
    pairs: dict[Key, Pair] = field(default_factory=dict)
    last_logits: tuple[Tensor, Tensor] | None = None
    not_finite: NotFinite | None = None
    sides: tuple[TracedSide, ...] = ()
    last_layer: int = -1

    def stream_before(self, layer: int | None) -> Pair | None:
        """The residual stream that enters a layer, or for None the final norm."""
        return self.pairs.get(_stream_key(self.last_layer + 1 if layer is None else layer))


def _stream_key(layer: int) -> Key:
    return ("layer_output", layer - 1) if layer else ("embedding", None)


def gather(
    pairing: Pairing, suspects: Collection[OpLocation], layers: int, on_step: Callable[[], object]
) -> Evidence:
    """`layers` is how many the first run has seen."""
    evidence = Evidence(last_layer=layers - 1)
    kept_layers = {suspect["layer"] for suspect in suspects}
    streams = {_stream_key(layers if layer is None else layer) for layer in kept_layers}
    kept: dict[Key, list[tuple[Output, Output]]] = defaultdict(list)
    before: dict[str, Output] = {}
    logits: dict[str, Tensor] = {}
    with pairing.steppers() as (reference, candidate):
        for ours, theirs in pairing.outputs(reference, candidate, on_step):
            for side, output in (("candidate", theirs), ("reference", ours)):
                if output is None:
                    continue
                if evidence.not_finite is None and not output.values.isfinite().all():
                    evidence.not_finite = NotFinite(side, output, before.get(side))
                if (output.op, output.step) == ("logits", pairing.script.last_step):
                    logits[side] = output.values[-1].double()
                before[side] = output
            if ours and theirs and ours[:4] == theirs[:4] and ours.values.shape == theirs.values.shape:
                key = ours.op, ours.layer
                if ours.layer in kept_layers or key in streams or ours.op == "router":
                    kept[key].append((ours, theirs))
        evidence.sides = reference.report(), candidate.report()
    if len(logits) == 2:
        evidence.last_logits = logits["reference"], logits["candidate"]
    for key, outputs in kept.items():
        alike = [pair for pair in outputs if pair[0].values.shape[1] == outputs[0][0].values.shape[1]]
        evidence.pairs[key] = Pair(
            torch.cat([ours.values for ours, _ in alike]).double(),
            torch.cat([theirs.values for _, theirs in alike]).double(),
            torch.cat([ours.position + torch.arange(len(ours.values)) for ours, _ in alike]),
        )
    return evidence
