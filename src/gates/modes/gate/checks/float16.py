"""Whether a checkpoint that declares float16 has activations that float16 cannot hold."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gates.common.progress import progress
from gates.common.text import number
from gates.engines.engine import Engine
from gates.engines.protocols import Runner, Tokens
from gates.results.artifact import UNCHECKED, ArtifactDifference
from gates.results.trace import place_name
from gates.sides.job import Job
from gates.sides.side import Side

LARGEST = torch.finfo(torch.float16).max


class _Peak(NamedTuple):
    value: float
    place: str


def float16_differences(job: Job, runners: Sequence[Runner], sequences: Tokens) -> list[ArtifactDifference]:
    """`sequences` holds each prompt's answer."""
    if job.candidate.model is job.baseline.model:
        return []
    rows = [[*prompt, *tokens[:-1]] for prompt, tokens in zip(job.prompt_tokens, sequences, strict=True)]
    peak = _overflow(job.candidate, runners[1], rows)
    if peak is None:
        return []
    summary = (
        f"The candidate declares float16, in which it would overflow: {peak.place} reaches "
        f"{number(peak.value)}, and float16 ends at {number(LARGEST)}. Declare or serve it as bfloat16."
    )
    if _overflow(job.baseline, runners[0], rows):
        return [{"name": UNCHECKED, "summary": f"{summary} The same holds for the baseline."}]
    return [{"name": "float16", "summary": summary}]


def _overflow(side: Side, runner: Runner, rows: Tokens) -> _Peak | None:
    serving = side.model.serving()
    if serving is None or not serving.float16 or not isinstance(runner, Engine):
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

    session = runner.watched(record).open([max(map(len, rows))])
    with progress(f"Looking for float16 overflow in the {side.name}", len(rows)) as advance:
        for row in rows:
            session.prefill(0, row, 0, tap)
            advance(1)
    found = (_Peak(value.item(), place) for place, value in peaks.items())
    return next((peak for peak in found if peak.value > LARGEST), None)
