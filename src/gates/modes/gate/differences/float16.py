"""Whether a checkpoint that declares float16 has activations that float16 cannot hold."""

from typing import NamedTuple

import torch
from torch import Tensor

from gates.common.progress import progress
from gates.common.text import number
from gates.compare.divergence import Texts
from gates.engines.engine import Engine
from gates.engines.protocols import Tokens
from gates.modes.gate.observations import SideRecord
from gates.results.artifact import ArtifactDifference
from gates.results.trace import place_name
from gates.sides.side import Side

LARGEST = torch.finfo(torch.float16).max


class _Peak(NamedTuple):
    value: float
    place: str


def float16_differences(
    baseline: SideRecord, candidate: SideRecord, texts: Texts
) -> list[ArtifactDifference]:
    if candidate.side.model is baseline.side.model:
        return []
    rows = [[*prompt, *tokens[:-1]] for prompt, tokens in zip(texts.prompts, texts.sequences, strict=True)]
    peak = _overflow(candidate.side, candidate.engine, rows)
    if peak is None:
        return []
    summary = (
        f"The candidate declares float16, in which it would overflow: {peak.place} reaches "
        f"{number(peak.value)}, and float16 ends at {number(LARGEST)}. Declare or serve it as bfloat16."
    )
    if _overflow(baseline.side, baseline.engine, rows):
        return [{"name": "baseline_float16", "summary": f"{summary} The same holds for the baseline."}]
    return [{"name": "float16", "summary": summary}]


def _overflow(side: Side, engine: Engine, rows: Tokens) -> _Peak | None:
    serving = side.model.serving()
    if serving is None or not serving.float16:
        return None
    peaks: dict[str, Tensor] = {}

    def record(what: str, layer: int | None, values: Tensor) -> None:
        place, largest = place_name(what, layer), values.abs().amax()
        peaks[place] = torch.fmax(peaks.get(place, largest), largest)

    def tap(op: str, layer: int | None, values: Tensor) -> Tensor:
        record(op, layer, values)
        if op == "gate_up" and values.shape[-1] / 2 == serving.mlp_width:
            # It has no breakpoint. For a gate that large, every usual activation is the identity.
            gate, up = values.float().chunk(2, dim=-1)
            record("the input of down", layer, gate.relu() * up)
        return values

    session = engine.watched(record).open([max(map(len, rows))])
    with progress(f"Looking for float16 overflow in the {side.name}", len(rows)) as advance:
        for row in rows:
            session.prefill(0, row, 0, tap)
            advance(1)
    found = (_Peak(value.item(), place) for place, value in peaks.items())
    return next((peak for peak in found if peak.value > LARGEST), None)
