"""What the layouts of integer codes share: a weight is (code - zero point) × scale."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gates.checkpoint.safetensors.layouts import BadTensor, Form, check_scale
from gates.formats.base import Weight, pack_nibbles, pad, unpack_nibbles
from gates.formats.bf16 import Dequantized
from gates.formats.integers import BY_WIDTH, Integers


def from_words(words: Tensor, width: int, count: int) -> Tensor:
    """[rows, words] int32 -> [rows, count] uint8. A word's low bits come first."""
    data = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return unpack_nibbles(data, count) if width == 4 else data[:, :count]


def to_words(codes: Tensor, width: int) -> Tensor:
    whole = pad(codes, columns=32 // width)
    data = pack_nibbles(whole) if width == 4 else whole
    return data.flatten().contiguous().view(torch.int32).view(len(codes), -1)


@dataclass(frozen=True)
class IntegerLayout:
    width: int
    group: int | None = None
    """The columns that share a scale, or None for the whole row."""
    symmetric: bool = True
    reordered: bool = False
    """A tensor gives each column's group, so that a group's columns need not be neighbours."""

    def form(self, columns: int) -> Form:
        label = BY_WIDTH[self.width].label_of(self.group, columns, not self.symmetric)
        if self.reordered and self._groups(columns) > 1:
            return Form(f"{label}_reordered", Dequantized.bits, dequantized=True)
        if not Integers.takes(self.group, columns):
            return Form(label, Dequantized.bits, dequantized=True)
        return Form(label, self.width + (16 if self.symmetric else 24) * self._groups(columns) / columns)

    def write(self, weight: Weight) -> dict[str, Tensor]:
        raise ValueError(f"{self} is only read.")

    @property
    def _middle(self) -> int:
        return 1 << self.width - 1

    def _groups(self, columns: int) -> int:
        return -(-columns // (self.group or columns))

    def _words(self, count: int) -> int:
        return -(-count * self.width // 32)

    def _in_order(self, columns: int, device: torch.device) -> Tensor:
        """Each column's group, where none is reordered."""
        return torch.arange(columns, device=device) // min(self.group or columns, columns)

    def _scales(self, stored: Mapping[str, Tensor], name: str) -> Tensor:
        """AutoRound gives a symmetric group the sign that puts its largest weight on the lowest code."""
        scales = stored[name]
        check_scale(scales.float().abs() if self.symmetric else scales.float(), 1 << self.width, name)
        return scales

    def _order(self, stored: Mapping[str, Tensor], name: str, columns: int) -> Tensor | None:
        if (order := stored.get(name)) is None:
            return None
        in_order = self._in_order(columns, order.device)
        if not self.reordered and (order != in_order).any():
            raise BadTensor(name, "reorders the columns, which its config does not declare")
        # A server sorts the columns by group, and then counts on whole groups.
        if (order.sort().values != in_order).any():
            raise BadTensor(name, "does not give each group its number of columns")
        return order

    def _weight(self, codes: Tensor, scales: Tensor, zeros: Tensor | None, order: Tensor | None) -> Weight:
        """From [out, in] codes, and [out, groups] scales and zero points. The integers have no sign."""
        columns = codes.shape[1]
        if not (form := self.form(columns)).dequantized:
            return BY_WIDTH[self.width].of(codes, scales, self.group, zeros)
        order = self._in_order(columns, codes.device) if order is None else order
        values = codes.float().sub_(self._middle if zeros is None else zeros[:, order]).mul_(scales[:, order])
        stored_bytes = (codes.numel() + (0 if zeros is None else zeros.numel())) * self.width // 8
        return Dequantized(values.bfloat16().contiguous(), form.label, stored_bytes + scales.nbytes)

    def _checked(self, weight: Weight) -> Integers:
        columns = weight.shape[1]
        group = self.group if self._groups(columns) > 1 else None
        if (
            self.reordered
            or not isinstance(weight, BY_WIDTH[self.width])
            or (weight.group, weight.zeros is None) != (group, self.symmetric)
        ):
            raise ValueError(f"{self} cannot hold the codes of this {weight.label} matrix.")
        return weight
