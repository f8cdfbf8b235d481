"""What the readers of GGUF and of APR share: ggml's types, and llama.cpp's names and order of rows."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

import gguf
import torch
from torch import Tensor

from gates.checkpoint.architecture import describe, matrix_shapes, vector_sizes
from gates.checkpoint.base import Checkpoint, not_emulated_note, storage_notes
from gates.checkpoint.declared import Declared, StoredMatrix
from gates.checkpoint.gguf.tensor import GgufTensor
from gates.checkpoint.serving import Serving
from gates.checkpoint.spec import EMBEDDING, HEAD, Rope
from gates.checkpoint.tensors import FLOATS, Expected, require_finite
from gates.common.errors import InputError
from gates.formats.base import Weight
from gates.formats.bf16 import Bf16, Dequantized
from gates.formats.integers import BY_WIDTH

ROPE_DIVISORS = "rope_freqs.weight"
_ARCHITECTURES = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
_WIDTHS = ("hidden_size", "num_attention_heads", "head_dim")


class GgmlCheckpoint(Checkpoint):
    _runtime: str
    """The program that such a file is made for."""
    _tensors: Mapping[str, GgufTensor]
    _serving: Serving
    _neighbours: bool
    """Whether the rows of q and k are in llama.cpp's order."""
    _packs = True

    def matrix(self, module: str, device: torch.device) -> Weight:
        name = f"{EMBEDDING if module == HEAD and self.spec.tied_head else module}.weight"
        stored = self._tensors[self._stored_name(name)]
        if width := self._width(stored):
            codes, scales, group = stored.integers()
            codes_there, scales_there = (
                self._ordered(name, each).to(device)
                for each in (torch.from_numpy(codes), self._scaled(name, torch.from_numpy(scales)))
            )
            require_finite(scales_there.float() * (1 << width - 1), self._stored_name(name), self.name)
            return BY_WIDTH[width].of(codes_there, scales_there, group, source=stored.label)
        values = self._read(name, device, torch.bfloat16)
        return (
            Bf16(values) if stored.dtype in FLOATS else Dequantized(values, stored.label, stored.data.nbytes)
        )

    def vector(self, name: str, device: torch.device) -> Tensor:
        return self._read(name, device, torch.float32)

    def serving(self) -> Serving:
        return self._serving

    @abstractmethod
    def _stored_name(self, name: str) -> str:
        """A tensor's name in the file, from its Hugging Face name."""

    def _scaled(self, name: str, values: Tensor) -> Tensor:
        """A tensor's values or scales, times any factor that the file holds apart."""
        return values

    def _describe(self, config: dict[str, Any]) -> None:
        """Lists as long as these sizes are about to be made, so the tensors must bear them out first."""
        widest = max((size for tensor in self._tensors.values() for size in tensor.shape), default=0)
        for key, most in ({"num_hidden_layers": len(self._tensors)} | dict.fromkeys(_WIDTHS, widest)).items():
            if isinstance(config.get(key), int) and config[key] > most:
                raise InputError(
                    f"{self.name} claims {key}={config[key]}, which is more than its tensors hold. "
                    "Download or convert the model again."
                )
        self.spec, self.context = describe(config, self.name)
        self.vocab_size, self.layer_count = self.spec.vocab_size, self.spec.layers
        self._names = gguf.get_tensor_name_map(_ARCHITECTURES[self.spec.family], self.layer_count)

    def _gguf_name(self, name: str) -> str:
        module, _, kind = name.rpartition(".")
        return f"{self._names[module]}.{kind}"

    def _expected(self) -> dict[str, Expected]:
        """In any type, since the header's reader has refused those that cannot be decoded."""
        shapes: dict[str, tuple[int, ...]] = {f"{m}.weight": s for m, s in matrix_shapes(self.spec).items()}
        shapes |= {name: (size,) for name, size in vector_sizes(self.spec).items()}
        types = tuple({tensor.dtype for tensor in self._tensors.values()})
        expected = {self._stored_name(name): Expected(types, (shape,)) for name, shape in shapes.items()}
        if self._neighbours and ROPE_DIVISORS in self._tensors:
            expected[ROPE_DIVISORS] = Expected(FLOATS, ((self.spec.attention[0].head_dim // 2,),))
        return expected

    def _scale_rope(self) -> None:
        """llama3's rope scaling is stored as one divisor for each frequency."""
        divisors = torch.from_numpy(self._tensors[ROPE_DIVISORS].values())
        frequencies = torch.tensor(self.spec.attention[0].rope.frequencies) / divisors
        if not (frequencies.isfinite() & (frequencies > 0)).all():
            raise InputError(f"{ROPE_DIVISORS} in {self.name} must be positive. Convert the model again.")
        rope = Rope(tuple(frequencies.tolist()))
        self.spec = replace(
            self.spec, attention=tuple(replace(each, rope=rope) for each in self.spec.attention)
        )

    def _account(self) -> None:
        """Set what follows from the matrices' types."""
        stored = {m: self._tensors[self._stored_name(f"{m}.weight")] for m in matrix_shapes(self.spec)}
        sites = self.spec.module_sites()
        self.declared = Declared({m: StoredMatrix(sites[m], stored[m].label) for m in sites if m in stored})
        bits = {module: tensor.bits if self._width(tensor) else 16 for module, tensor in stored.items()}
        self.table_bits = bits[EMBEDDING], bits.get(HEAD, bits[EMBEDDING])
        layers = [module for module in stored if module not in (EMBEDDING, HEAD)]
        self.stored_bits = fmean([bits[m] for m in layers], [math.prod(stored[m].shape) for m in layers])
        self.notes = tuple(self._notes(list(stored.values())))

    def _notes(self, matrices: list[GgufTensor]) -> Iterator[str]:
        rounded = [each.dtype.replace("F", "fp") for each in matrices if each.dtype in ("F16", "F32")]
        kept = [each.dtype for each in matrices if self._width(each)]
        widened = [each.dtype for each in matrices if each.dtype not in FLOATS and not self._width(each)]
        yield from storage_notes(self.name, rounded=rounded, kept=kept, dequantized=widened)
        if kept or widened:
            yield not_emulated_note(self.name, f"its activations (in {self._runtime})")

    def _width(self, tensor: GgufTensor) -> int | None:
        return tensor.width if self._packs else None

    def _read(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        stored_name = self._stored_name(name)
        values = self._scaled(name, torch.from_numpy(self._tensors[stored_name].values())).to(dtype)
        return require_finite(self._ordered(name, values).contiguous().to(device), stored_name, self.name)

    def _ordered(self, name: str, rows: Tensor) -> Tensor:
        """llama.cpp rotates the neighbours (2i, 2i + 1) of a head, and we the pair (i, i + head_dim / 2)."""
        if self._neighbours and name.split(".")[-2] in ("q_proj", "k_proj"):
            return (
                rows.unflatten(0, (-1, self.spec.attention[0].head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
            )
        return rows
