"""Integer codes with a scale, and perhaps a zero point, for each row or each group of columns.

`int8` and `int4` are the variants that a policy can name. A checkpoint may store any other.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from gates.formats.base import Weight, block_amax, pack_nibbles, pad, scale_for, spread, unpack_nibbles
from gates.formats.packing import (
    UNIT,
    Packed,
    StackPlanes,
    byte_chunks,
    nibble_chunk,
    paired,
    row_pairs,
    unit_bytes,
    unit_words,
)
from gates.formats.registry import FOUR_BIT_ERROR, INT8_ERROR

GROUPS = (128, 64, 32)
SCALE_TYPES = {torch.bfloat16: "Bf16Scales", torch.float16: "Fp16Scales", torch.float32: "Fp32Scales"}
_SMALLEST_BF16 = 2.0**-133


@dataclass(frozen=True, eq=False)
class Integers(Weight):
    """A weight is (code - zero point) × scale. Codes and zero points have no sign."""

    width: ClassVar[int]
    """A code's bits."""

    codes: Tensor  # [out, in] uint8, or at 4 bits [out, ceil(in / 2)] with the even column in the low nibble
    scales: Tensor  # [out, groups] in one of SCALE_TYPES, of either sign
    zeros: Tensor | None  # [out, groups] uint8. Without them, the zero point is the middle code.
    group: int | None
    """The columns that share a scale, or None for the whole row. The last group may be short."""
    columns: int
    source: str | None = None
    """The checkpoint's own name for the format, such as `gguf_q8_0`."""

    @classmethod
    def own_group(cls, columns: int) -> int | None:
        """The group that `quantize` uses."""
        return None

    @staticmethod
    def takes(group: int | None, columns: int) -> bool:
        """Whether the kernel reads such groups."""
        return group is None or group >= columns or group == 32 or (group > 0 and group % 64 == 0)

    @classmethod
    def label_of(cls, group: int | None, columns: int, zeros: bool) -> str:
        """Such as `int4`, `int4_g32`, `int4_row` or `int8_g128_zp`."""
        group, own = _within(group, columns), _within(cls.own_group(columns), columns)
        if group == own and not zeros:
            return cls.name
        return f"{cls.name}_{f'g{group}' if group else 'row'}{'_zp' * zeros}"

    @classmethod
    def of(
        cls,
        codes: Tensor,
        scales: Tensor,
        group: int | None,
        zeros: Tensor | None = None,
        source: str | None = None,
    ) -> Self:
        """From [out, in] codes of any type. Scales and zero points broadcast to [out, groups]."""
        rows, columns = codes.shape
        if not cls.takes(group, columns) or scales.dtype not in SCALE_TYPES:
            raise ValueError(
                f"No kernel reads groups of {group} with {scales.dtype} scales. Dequantize them."
            )
        group = _within(group, columns)
        shape = (rows, -(-columns // (group or columns)))
        codes = codes.to(torch.uint8)
        return cls(
            (pack_nibbles(codes) if cls.width == 4 else codes).contiguous(),
            scales.expand(shape).contiguous(),
            None if zeros is None else zeros.to(torch.uint8).expand(shape).contiguous(),
            group,
            columns,
            source,
        )

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        """Scales and quotients are rounded to bf16, as compressed-tensors does in a bf16 model."""
        columns, middle = weight.shape[1], 1 << cls.width - 1
        group = cls.own_group(columns) or columns
        scales = scale_for(block_amax(weight, group), middle - 0.5).clamp(min=_SMALLEST_BF16).bfloat16()
        quotients = (weight / spread(scales.float(), columns, group)).bfloat16()
        return cls.of(quotients.round().clamp(-middle, middle - 1) + middle, scales, group)

    def unsigned(self) -> Tensor:
        """[out, in] uint8: the codes, a byte each."""
        return unpack_nibbles(self.codes, self.columns) if self.width == 4 else self.codes

    def dequantize(self) -> Tensor:
        def each(values: Tensor) -> Tensor:
            return spread(values.float(), self.columns, self.group) if self.group else values.float()

        zeros = 1 << self.width - 1 if self.zeros is None else each(self.zeros)
        return (self.unsigned().float() - zeros) * each(self.scales)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.columns

    @property
    def label(self) -> str:
        return self.source or self.label_of(self.group, self.columns, self.zeros is not None)

    @property
    def reader(self) -> str:
        scales = SCALE_TYPES[self.scales.dtype if self.group else torch.float32]
        return f"Integers<{self.width}, {self.group or 0}, {scales}, {int(self.zeros is not None)}>"

    def pack(self, stack: StackPlanes) -> Packed:
        if self.width == 4:
            data = nibble_chunk(stack(lambda w: paired(unit_words(w.codes, w))))
        else:  # as signed bytes, with neighbouring columns 16 bits apart
            data = byte_chunks(
                stack(lambda w: (unit_bytes(w.codes) ^ 128).unflatten(1, (-1, 2, 2)).mT.flatten(1))
            )
        per_unit = 2 if self.group == UNIT // 2 else 1
        addends = None
        if self.zeros is not None:  # the kernel has 128 + code at 4 bits, and code - 128 at 8
            bias = -128 if self.width == 4 else 128
            addends = row_pairs(
                bias - stack(lambda w: pad(w.zeros, columns=per_unit)).float(), torch.bfloat16
            )
        if self.group is None:
            return Packed(data, row_pairs(stack(lambda w: w.scales.float())), None, addends)
        scales = stack(lambda w: pad(w.scales, columns=per_unit))
        return Packed(data, None, row_pairs(scales, scales.dtype), addends)


class Int8(Integers):
    """Integers with one bf16 scale for each row, as compressed-tensors' `W8A8` rounds weights."""

    name = "int8"
    bits = width = 8
    error = INT8_ERROR


class Int4(Integers):
    """Integers with one bf16 scale for each 128 weights (or 64 or 32, to divide a row), as in `W4A16`."""

    name = "int4"
    bits = 4.125
    width = 4
    error = FOUR_BIT_ERROR

    @classmethod
    def own_group(cls, columns: int) -> int:
        return next((group for group in GROUPS if columns % group == 0), GROUPS[-1])


BY_WIDTH: dict[int, type[Integers]] = {4: Int4, 8: Int8}


def _within(group: int | None, columns: int) -> int | None:
    return group if group and group < columns else None
