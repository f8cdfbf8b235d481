"""The cosines and sines of a model's ropes, for each position of a session."""

import torch
from torch import Tensor

from gates.checkpoint.spec import ModelSpec, Rope


class Angles:
    def __init__(self, spec: ModelSpec, positions: int, device: torch.device) -> None:
        ropes = {attention.rope for attention in spec.attention}
        tables = {rope: _table(rope, positions, device, rope.short_context) for rope in ropes}
        long = {rope: _table(rope, positions, device, 0) for rope in ropes if rope.short_context}
        self._layers = [(each.rope, tables[each.rope], long.get(each.rope)) for each in spec.attention]

    def of(self, layer: int, prompt_length: int = 0) -> tuple[Tensor, Tensor]:
        """[positions, pairs] each. A prompt past the short context is all read at the long frequencies."""
        rope, table, long = self._layers[layer]
        return long if long and prompt_length > (rope.short_context or 0) else table


def _table(rope: Rope, positions: int, device: torch.device, long_from: int | None) -> tuple[Tensor, Tensor]:
    counts = torch.arange(positions, device=device)[:, None]
    angles = counts * torch.tensor(rope.frequencies, dtype=torch.float32, device=device)
    if long_from is not None:
        angles[long_from:] = counts[long_from:] * angles.new_tensor(rope.long_frequencies)
    return (angles.double().cos() * rope.gain).float(), (angles.double().sin() * rope.gain).float()
