"""A GGUF file. Quantized matrices are dequantized by the `gguf` package as they are read."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import gguf
import torch
from torch import Tensor

from gates.checkpoint.architecture import describe, matrix_shapes, vector_sizes
from gates.checkpoint.base import Checkpoint, not_emulated_note, storage_notes
from gates.checkpoint.declared import Declared, StoredMatrix
from gates.checkpoint.families import FAMILIES
from gates.checkpoint.files import fingerprint_files
from gates.checkpoint.gguf.config import gguf_config
from gates.checkpoint.gguf.header import read_header
from gates.checkpoint.gguf.serving import gguf_serving
from gates.checkpoint.gguf.tokenizer import gguf_tokenizer
from gates.checkpoint.serving import Serving
from gates.checkpoint.spec import EMBEDDING, HEAD, role_sites
from gates.checkpoint.tensors import FLOATS, Expected, require_finite, require_tensors
from gates.common.errors import InputError
from gates.formats.base import Weight
from gates.formats.bf16 import Bf16, Dequantized
from gates.results.artifact import UNCHECKED

_ROPE_DIVISORS = "rope_freqs.weight"
_ARCHITECTURES = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
_ANY_TYPE = tuple(kind.name for kind in gguf.GGMLQuantizationType)
_SCALES = ("scale", "input_scale")
"""One number each beside a matrix. llama.cpp multiplies by the first, and only loads the second."""


class GgufCheckpoint(Checkpoint):
    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self._metadata, self._tensors = read_header(path)
        self.fingerprint = cache(partial(fingerprint_files, [path]))
        self.tokenizer = cache(partial(gguf_tokenizer, self._metadata, name))
        self.spec, self.context = describe(gguf_config(self._metadata, self._tensors, name), name)
        self.vocab_size, self.layer_count = self.spec.vocab_size, self.spec.layers
        self._serving = gguf_serving(self._metadata, self.vocabulary(), name)
        self.end_tokens = self._serving.served_ends
        self._names = gguf.get_tensor_name_map(_ARCHITECTURES[self.spec.family], self.layer_count)
        self._neighbours = FAMILIES[self.spec.family].gguf_rope == "neighbours"
        self._check_tensors()
        if _ROPE_DIVISORS in self._tensors:
            self._scale_rope()
        self.notes = tuple(self._notes())
        self.declared = Declared(dict(self._stored_matrices()))

    def matrix(self, module: str, device: torch.device) -> Weight:
        name = f"{EMBEDDING if module == HEAD and self.spec.tied_head else module}.weight"
        stored, values = self._tensors[self._stored_name(name)], self._read(name, device, torch.bfloat16)
        if stored.dtype in FLOATS:
            return Bf16(values)
        return Dequantized(values, f"gguf_{stored.dtype.lower()}", stored.data.nbytes)

    def vector(self, name: str, device: torch.device) -> Tensor:
        return self._read(name, device, torch.float32)

    def vocabulary(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self._metadata.get("tokenizer.ggml.tokens", ()))}

    def serving(self) -> Serving:
        return self._serving

    def _stored_matrices(self) -> Iterator[tuple[str, StoredMatrix]]:
        for module, site in role_sites(self.layer_count).items():
            if stored := self._tensors.get(self._stored_name(f"{module}.weight")):
                label = Bf16.name if stored.dtype in FLOATS else f"gguf_{stored.dtype.lower()}"
                yield module, StoredMatrix(site, label)

    def _stored_name(self, name: str) -> str:
        module, _, kind = name.rpartition(".")
        return f"{self._names[module]}.{kind}"

    def _read(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        stored_name = self._stored_name(name)
        values = torch.from_numpy(self._tensors[stored_name].values())
        if (
            name.endswith(".weight")
            and (scale := stored_name.removesuffix("weight") + "scale") in self._tensors
        ):
            values *= self._tensors[scale].values().item()
        values = values.to(dtype)
        if self._neighbours and name.split(".")[-2] in ("q_proj", "k_proj"):
            # llama.cpp rotates the neighbours (2i, 2i + 1) of a head, and we the pair (i, i + head_dim / 2).
            values = values.unflatten(0, (-1, self.spec.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        return require_finite(values.contiguous().to(device), stored_name, self.name)

    def _check_tensors(self) -> None:
        shapes: dict[str, tuple[int, ...]] = {f"{m}.weight": s for m, s in matrix_shapes(self.spec).items()}
        shapes |= {name: (size,) for name, size in vector_sizes(self.spec).items()}
        expected = {self._stored_name(name): Expected(_ANY_TYPE, (shape,)) for name, shape in shapes.items()}
        if self._neighbours and _ROPE_DIVISORS in self._tensors:
            expected[_ROPE_DIVISORS] = Expected(FLOATS, ((self.spec.head_dim // 2,),))
        modules = [module for module in matrix_shapes(self.spec) if module != EMBEDDING]
        possible = (self._stored_name(f"{module}.{part}") for module in modules for part in _SCALES)
        scales = [name for name in possible if name in self._tensors]
        expected |= dict.fromkeys(scales, Expected(FLOATS, ((1,),)))
        require_tensors(expected, self._tensors, (), self.name)
        for name in scales:
            if not 0 < (value := self._tensors[name].values().item()) < math.inf:
                raise InputError(
                    f"{name} in {self.name} is {value}, but a scale must be positive and finite. "
                    "Convert the model again."
                )
        if self.spec.family == "qwen2" and any(".ffn_" in n and n.endswith(".scale") for n in scales):
            summary = (
                f"{self.name} has separate scales in its MLP. They are applied here, but llama.cpp's "
                "build 9222 ignores them for qwen2: gate the server that will run it."
            )
            self.hazards = ({"name": UNCHECKED, "summary": summary},)

    def _scale_rope(self) -> None:
        """llama3's rope scaling is stored as one divisor for each frequency."""
        divisors = torch.from_numpy(self._tensors[_ROPE_DIVISORS].values())
        frequencies = torch.tensor(self.spec.rope_frequencies) / divisors
        if not (frequencies.isfinite() & (frequencies > 0)).all():
            raise InputError(f"{_ROPE_DIVISORS} in {self.name} must be positive. Convert the model again.")
        self.spec = replace(self.spec, rope_frequencies=tuple(frequencies.tolist()))

    def _notes(self) -> Iterator[str]:
        types = [tensor.dtype for tensor in self._tensors.values() if len(tensor.shape) == 2]
        rounded = [dtype.replace("F", "fp") for dtype in types if dtype in ("F16", "F32")]
        quantized = [dtype for dtype in types if dtype not in FLOATS]
        yield from storage_notes(self.name, rounded=rounded, dequantized=quantized)
        if quantized:
            yield not_emulated_note(self.name, "its activations (in llama.cpp)")
