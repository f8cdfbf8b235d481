"""A GGUF file, or the parts of a split one."""

import math
from functools import cache, partial
from pathlib import Path

from torch import Tensor

from gates.checkpoint.architecture import matrix_shapes
from gates.checkpoint.families import FAMILIES
from gates.checkpoint.files import fingerprint_files
from gates.checkpoint.gguf.base import ROPE_DIVISORS, GgmlCheckpoint
from gates.checkpoint.gguf.config import gguf_config
from gates.checkpoint.gguf.header import part_paths, read_header
from gates.checkpoint.gguf.serving import gguf_serving
from gates.checkpoint.gguf.tokenizer import gguf_tokenizer
from gates.checkpoint.spec import EMBEDDING
from gates.checkpoint.tensors import FLOATS, Expected, require_tensors
from gates.common.errors import InputError
from gates.results.artifact import UNCHECKED

_SCALES = ("scale", "input_scale")
"""One number each beside a matrix. llama.cpp multiplies by the first, and only loads the second."""


class GgufCheckpoint(GgmlCheckpoint):
    _runtime = "llama.cpp"

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self._metadata, self._tensors = read_header(path)
        self.fingerprint = cache(partial(fingerprint_files, list(part_paths(path, self._metadata))))
        self.tokenizer = cache(partial(gguf_tokenizer, self._metadata, name))
        self._describe(gguf_config(self._metadata, self._tensors, name))
        self._serving = gguf_serving(self._metadata, self.vocabulary(), name)
        self.end_tokens = self._serving.served_ends
        self._neighbours = FAMILIES[self.spec.family].gguf_rope == "neighbours"
        self._check_tensors()
        if ROPE_DIVISORS in self._tensors:
            self._scale_rope()
        self._account()

    def vocabulary(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self._metadata.get("tokenizer.ggml.tokens", ()))}

    def round_codes(self) -> bool:
        if packed := any(self._width(tensor) for tensor in self._tensors.values() if len(tensor.shape) == 2):
            self._packs = False
            self._account()
        return packed

    def _stored_name(self, name: str) -> str:
        return self._gguf_name(name)

    def _scaled(self, name: str, values: Tensor) -> Tensor:
        module, _, kind = self._stored_name(name).rpartition(".")
        if kind == "weight" and (scale := self._tensors.get(f"{module}.scale")):
            return values.float() * scale.values().item()
        return values

    def _check_tensors(self) -> None:
        modules = [module for module in matrix_shapes(self.spec) if module != EMBEDDING]
        possible = (self._stored_name(f"{module}.{part}") for module in modules for part in _SCALES)
        scales = [name for name in possible if name in self._tensors]
        expected = self._expected() | dict.fromkeys(scales, Expected(FLOATS, ((1,),)))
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
