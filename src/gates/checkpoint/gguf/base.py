"""What the readers of GGUF and of APR share: ggml's types, and llama.cpp's order of rows."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gates.checkpoint.architecture import describe, matrix_shapes, vector_sizes
from gates.checkpoint.base import Checkpoint, storage_notes
from gates.checkpoint.gguf.architecture import ROPE_DIVISORS
from gates.checkpoint.gguf.blocks import DECODERS
from gates.checkpoint.gguf.config import require_sizes_fit
from gates.checkpoint.gguf.names import expert_of
from gates.checkpoint.gguf.tensor import GgufTensor
from gates.checkpoint.quant_config import QuantConfig, StoredMatrix
from gates.checkpoint.serving import Serving
from gates.checkpoint.spec import EMBEDDING, HEAD
from gates.checkpoint.tensors import FLOATS, Expected, require_finite
from gates.common.errors import InputError
from gates.formats.base import Weight
from gates.formats.bf16 import Bf16, Dequantized
from gates.formats.encoded import Encoded
from gates.formats.integers import BY_WIDTH


class _Rows(NamedTuple):
    """Where a matrix lies in the file."""

    tensor: str
    rows: range
    """Counted through all experts of a stack."""


class GgmlCheckpoint(Checkpoint):
    _tensors: Mapping[str, GgufTensor]
    _serving: Serving
    _neighbours: bool
    """Whether the rows of q and k are in llama.cpp's order."""

    def matrix(self, module: str, device: torch.device) -> Weight:
        name, rows = self._rows[module]
        stored = self._tensors[name].rows(rows)
        if width := stored.width:
            codes, scales, group = stored.integers()
            codes_there, scales_there = (
                self._ordered(module, each).to(device)
                for each in (torch.from_numpy(codes), self._scaled(module, torch.from_numpy(scales)))
            )
            require_finite(scales_there.float() * (1 << width - 1), name, self.name)
            return BY_WIDTH[width].of(codes_there, scales_there, group, source=stored.label)
        values = self._scaled(module, torch.from_numpy(stored.values())).bfloat16()
        values = require_finite(self._ordered(module, values).contiguous().to(device), name, self.name)
        return Bf16(values) if stored.dtype in FLOATS else Dequantized(values, stored.label, stored.nbytes)

    def encoded(self, module: str, device: torch.device) -> Weight:
        weight = self.matrix(module, device)  # which checks its values
        if not self._decodable(module):
            return weight
        name, rows = self._rows[module]
        stored = self._tensors[name].rows(rows)
        data = self._ordered(module, torch.from_numpy(stored.data.copy()).view(len(rows), -1))
        blocks = data.reshape(-1, stored.block[1]).to(device)
        decode, shape = DECODERS[stored.dtype], weight.shape
        return Encoded(
            {"blocks": blocks}, lambda held: decode(held["blocks"]).view(shape), shape, stored.label
        )

    def encoded_bits(self, module: str) -> float:
        tensor = self._tensors[self._rows[module].tensor]
        return tensor.bits if tensor.width or self._decodable(module) else 16

    def _decodable(self, module: str) -> bool:
        """Whether the matrix's rows are whole blocks of a type in `DECODERS`, with no separate scale."""
        tensor = self._tensors[name := self._rows[module].tensor]
        scaled = name.removesuffix("weight") + "scale" in self._tensors
        return tensor.dtype in DECODERS and tensor.shape[-1] % tensor.block[0] == 0 and not scaled

    def vector(self, name: str, device: torch.device) -> Tensor:
        stored = self._names[name]
        values = self._ordered(name.rpartition(".")[0], torch.from_numpy(self._tensors[stored].values()))
        if self.spec.norm_offset and name.endswith("norm.weight"):  # The converter has added it.
            values = values - self.spec.norm_offset
        return require_finite(values.contiguous().to(device), stored, self.name)

    def serving(self) -> Serving:
        return self._serving

    def _scaled(self, module: str, values: Tensor) -> Tensor:
        """A matrix's values or scales, times any factor that the file holds apart."""
        return values

    def _describe(self, config: dict[str, Any]) -> None:
        require_sizes_fit(config, self._tensors, self.name)
        self.spec, self.context = describe(config, self.name)
        self.vocab_size, self.layer_count = self.spec.vocab_size, self.spec.layers

    def _locate(self, names: Mapping[str, str]) -> dict[str, Expected]:
        """Find each matrix's rows, from our names -> the file's. Returns the tensors that this calls for."""
        self._names, self._rows = names, dict[str, _Rows]()
        shapes: dict[str, tuple[int, ...]] = {
            names[n]: (size,) for n, size in vector_sizes(self.spec).items()
        }
        heights, experts = defaultdict[str, int](int), defaultdict[str, set[int | None]](set)
        for module, (rows, columns) in matrix_shapes(self.spec).items():
            name = names[f"{module}.weight"]
            self._rows[module] = _Rows(name, range(heights[name], heights[name] + rows))
            heights[name] += rows
            experts[name].add(expert_of(module))
            count = len(experts[name])
            shapes[name] = (count, heights[name] // count, columns) if count > 1 else (heights[name], columns)
        if self.spec.tied_head:
            self._rows[HEAD] = self._rows[EMBEDDING]
        # In any type, since the header's reader has refused those that cannot be decoded.
        types = tuple({tensor.dtype for tensor in self._tensors.values()})
        expected = {name: Expected(types, (shape,)) for name, shape in shapes.items()}
        if self._divides_rope():
            expected[ROPE_DIVISORS] = Expected(FLOATS, ((self.spec.attention[0].head_dim // 2,),))
        return expected

    def _divides_rope(self) -> bool:
        """llama3's rope scaling is stored as one divisor for each frequency."""
        return self._neighbours and ROPE_DIVISORS in self._tensors

    def _divide_rope(self) -> None:
        rope, divisors = self.spec.attention[0].rope, torch.from_numpy(self._tensors[ROPE_DIVISORS].values())
        frequencies = torch.tensor(rope.frequencies) / divisors
        if not (frequencies.isfinite() & (frequencies > 0)).all():
            raise InputError(f"{ROPE_DIVISORS} in {self.name} must be positive. Convert the model again.")
        rope = replace(rope, frequencies=tuple(frequencies.tolist()))
        attention = tuple(replace(each, rope=rope) for each in self.spec.attention)
        self.spec = replace(self.spec, attention=attention)

    def _record_types(self) -> None:
        """Sets `quant_config`, `stored_bits` and `notes` from the matrices' types."""
        stored = {module: self._tensors[rows.tensor] for module, rows in self._rows.items()}
        sites = self.spec.module_sites().items()
        self.quant_config = QuantConfig(
            {
                module: StoredMatrix(site, stored[module].label, stored[module].inputs)
                for module, site in sites
            }
        )
        if self.spec.tied_head:
            del stored[HEAD]
        self.stored_bits = {m: each.bits if each.width else 16 for m, each in stored.items()}
        matrices = stored.values()
        rounded = [each.dtype.replace("F", "fp") for each in matrices if each.dtype in ("F16", "F32")]
        kept = [each.dtype for each in matrices if each.width]
        widened = [each.dtype for each in matrices if each.dtype not in FLOATS and not each.width]
        self.notes = tuple(storage_notes(self.name, rounded=rounded, kept=kept, dequantized=widened))

    def _ordered(self, module: str, rows: Tensor) -> Tensor:
        """llama.cpp rotates the neighbours (2i, 2i + 1) of a head, and we the pair (i, i + head_dim / 2)."""
        if self._neighbours and module.endswith(("q_proj", "k_proj")):
            pairs = self.spec.attention[0].head_dim // 2
            return rows.unflatten(0, (-1, pairs, 2)).transpose(1, 2).flatten(0, 2)
        return rows
