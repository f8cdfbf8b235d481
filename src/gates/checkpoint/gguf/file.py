"""A GGUF file, or the parts of a split one."""

import math
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from gates.checkpoint.families import FAMILIES
from gates.checkpoint.files import fingerprint_files
from gates.checkpoint.gguf.architecture import Hyperparameters
from gates.checkpoint.gguf.base import GgmlCheckpoint
from gates.checkpoint.gguf.config import gguf_config
from gates.checkpoint.gguf.header import part_paths, read_header
from gates.checkpoint.gguf.names import expert_of, gguf_names
from gates.checkpoint.gguf.serving import gguf_serving
from gates.checkpoint.gguf.tokenizer import adds_spaces, gguf_tokenizer, gguf_vocabulary
from gates.checkpoint.tensors import FLOATS, Expected, require_tensors
from gates.common.errors import InputError
from gates.results.artifact import ArtifactDifference

_SCALES = ("scale", "input_scale")
"""One number for each matrix of a tensor. llama.cpp multiplies by the first, and only loads the second."""
_UNSCALED = ("token_embd.weight", "ffn_gate_inp.weight", "ffn_gate_up_exps.weight")


class GgufCheckpoint(GgmlCheckpoint):
    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self._metadata, self._tensors = read_header(path)
        self.fingerprint = cache(partial(fingerprint_files, list(part_paths(path, self._metadata))))
        self.tokenizer = cache(partial(gguf_tokenizer, self._metadata, name))
        params = Hyperparameters(self._metadata, self._tensors, name)
        self._describe(gguf_config(params))
        self._architecture = FAMILIES[self.spec.family].gguf
        self._neighbours = self._architecture.neighbours
        self._serving = gguf_serving(self._metadata, name)
        self.end_tokens = self._serving.served_ends
        self._check_tensors(self._locate(gguf_names(self.spec, self._tensors, self._architecture.fused)))
        if self._divides_rope():
            self._divide_rope()
        self._record_types()
        if adds_spaces(self._metadata):
            self.notes += (
                f"llama.cpp puts a space after each special token in a prompt for {name}, as for any "
                "SentencePiece model with a leading space. Both sides read the same ids here.",
            )
        self.serving_issues = tuple(self._serving_issues(params.architecture))

    def vocabulary(self) -> dict[str, int]:
        return gguf_vocabulary(self._metadata)

    def vector(self, name: str, device: torch.device) -> Tensor:
        """A vector that `matrix` already applies as a scale is all ones here."""
        values = super().vector(name, device)
        return torch.ones_like(values) if self._names[name] in self._scales else values

    def _scaled(self, module: str, values: Tensor) -> Tensor:
        if (name := self._rows[module].tensor.removesuffix("weight") + "scale") not in self._scales:
            return values
        factors = self._tensors[name].values()
        return values.float() * factors[expert_of(module) if len(factors) > 1 else 0].item()

    def _possible_scales(self, expected: dict[str, Expected]) -> Iterator[tuple[str, Expected]]:
        for name in dict.fromkeys(place.tensor for place in self._rows.values()):
            if name not in self._tensors or name.endswith(_UNSCALED):
                continue
            for scale in (name.removesuffix("weight") + part for part in _SCALES):
                # One is Gemma 4's router's scale for each expert, unless NVFP4's own is folded into it.
                if scale not in expected or self._tensors[name].dtype == "NVFP4":
                    yield scale, Expected(FLOATS, (expected[name].shapes[0][:-2] or (1,),))

    def _check_tensors(self, expected: dict[str, Expected]) -> None:
        scales = {name: each for name, each in self._possible_scales(expected) if name in self._tensors}
        require_tensors(expected | scales, self._tensors, self._architecture.rope_tensors, self.name)
        for name in scales:
            for value in self._tensors[name].values().tolist():
                if not 0 < value < math.inf:
                    raise InputError(
                        f"{name} in {self.name} is {value}, but a scale must be positive and finite. "
                        "Convert the model again."
                    )
        self._scales = {name for name in scales if name.endswith(".scale")}

    def _serving_issues(self, architecture: str) -> Iterator[ArtifactDifference]:
        """The ways in which llama.cpp departs from what the file says."""
        remedy, attention = "Gate the server that will run it.", self.spec.attention[0]
        if self._architecture.ignores_mlp_scales and any(".ffn_" in name for name in self._scales):
            summary = (
                f"{self.name} has separate scales in its MLP. They are applied here, but llama.cpp's "
                f"build 9222 ignores them for {architecture}. {remedy}"
            )
            yield {"name": "ignored_scales", "summary": summary}
        if "blk.0.ffn_down.0.weight" in self._tensors:
            summary = (
                f"{self.name} has a tensor for each expert, which llama.cpp's build 9222 no longer loads. "
                "Convert the model again, unless an older build will run it."
            )
            yield {"name": "single_experts", "summary": summary}
        if self._architecture.ignores_window and attention.window:
            summary = (
                f"{self.name} has a sliding window of {attention.window:,} tokens. It is applied here, but "
                f"llama.cpp's build 9222 ignores it for {architecture}, so longer texts will differ. {remedy}"
            )
            yield {"name": "ignored_window", "summary": summary}
        if length := attention.rope.short_context:
            summary = (
                f"{self.name} has longrope. Here its long factors apply past {length:,} tokens, but "
                f"llama.cpp applies them to every text once it is started with a longer context. {remedy}"
            )
            yield {"name": "longrope", "summary": summary}
