"""A folder of config.json and safetensors."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from gates.checkpoint.architecture import describe, matrix_shapes, vector_sizes
from gates.checkpoint.base import Checkpoint, Model, storage_notes
from gates.checkpoint.files import fingerprint_files, read_json, read_optional_json
from gates.checkpoint.safetensors.layouts import Plain, read_matrix
from gates.checkpoint.safetensors.quantization import parse_quantization
from gates.checkpoint.safetensors.scales import ScaleReader, is_scale, zero_biases
from gates.checkpoint.safetensors.shards import Shards
from gates.checkpoint.serving import Serving, fingerprint_tokenizer, folder_serving
from gates.checkpoint.spec import EMBEDDING, HEAD
from gates.checkpoint.tensors import FLOATS, Expected, require_finite, require_tensors
from gates.checkpoint.tokenizer import load_tokenizer, read_end_tokens
from gates.common.errors import InputError
from gates.formats.base import Weight

_CONFIG_FILES = ("config.json", "generation_config.json", "hf_quant_config.json")
_ROPE_TABLE = re.compile(r"\.rotary_emb\.inv_freq$")
_CPU = torch.device("cpu")


class FolderModel(Model):
    """What a model in such a folder offers, whichever engine reads its weights."""

    folder: Path
    _shards: Shards

    def fingerprint(self) -> str:
        return self._fingerprint

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self._tokenizer

    def serving(self) -> Serving:
        return folder_serving(self.folder, self.end_tokens)

    def tokenizer_fingerprint(self) -> str:
        return fingerprint_tokenizer(self.folder)

    @cached_property
    def _fingerprint(self) -> str:
        configs = [self.folder / name for name in _CONFIG_FILES if (self.folder / name).exists()]
        return fingerprint_files([*configs, *self._shards.files])

    @cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase | None:
        return load_tokenizer(self.folder)


class FolderCheckpoint(FolderModel, Checkpoint):
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        config = read_json(folder / "config.json")
        declared, self.context = describe(config, name)
        self.vocab_size, self.layer_count = declared.vocab_size, declared.layers
        self.end_tokens = read_end_tokens(folder)
        self._quantization = parse_quantization(
            config, name, read_optional_json(folder / "hf_quant_config.json")
        )
        self._shards = Shards(folder)
        self.spec = replace(declared, tied_head=declared.tied_head and not self._has_own_head())
        self._shapes = matrix_shapes(self.spec)
        self._layouts = {
            name: self._quantization.layout_of(name, self._shards.entries) for name in self._shapes
        }
        self._check_tensors()
        sites = {module: site for module, site in self.spec.module_sites().items() if module in self._shapes}
        scales = ScaleReader(self._quantization, self._shards, sites, self._shapes, name)
        self.declared, self.hazards = (
            scales.declared(self.spec.heads, self.spec.attention[0].kv_heads),
            scales.hazards(),
        )
        self.stored_bits = self._mean_bits()
        self.notes = tuple(self._notes(untied=declared.tied_head != self.spec.tied_head))

    def matrix(self, module: str, device: torch.device) -> Weight:
        module = EMBEDDING if module == HEAD and self.spec.tied_head else module
        layout, shape = self._layouts[module], self._shapes[module]
        # Rounded first, because the largest fp32 values are infinite in bf16.
        dtype = torch.bfloat16 if isinstance(layout, Plain) else None
        stored = {part: self._read(f"{module}.{part}", device, dtype) for part in layout.tensors(shape)}
        return read_matrix(layout, stored, shape, module, self.name)

    def vector(self, name: str, device: torch.device) -> Tensor:
        return self._read(name, device, torch.float32)

    def _read(self, name: str, device: torch.device, dtype: torch.dtype | None) -> Tensor:
        return require_finite(self._shards.read(name, device).to(dtype=dtype), name, self.name)

    def _has_own_head(self) -> bool:
        """As in transformers, a stored head that differs from the embedding wins over the config's tie."""
        entries, names = self._shards.entries, (f"{HEAD}.weight", f"{EMBEDDING}.weight")
        if not all(name in entries and entries[name].dtype in FLOATS for name in names):
            return any(name.startswith((f"{HEAD}.weight", f"{HEAD}.qweight")) for name in entries)
        return not torch.equal(*(self._read(name, _CPU, torch.bfloat16) for name in names))

    def _check_tensors(self) -> None:
        expected = {
            f"{module}.{part}": tensor
            for module, layout in self._layouts.items()
            for part, tensor in layout.tensors(self._shapes[module]).items()
        }
        expected |= {name: Expected(FLOATS, ((size,),)) for name, size in vector_sizes(self.spec).items()}
        others = [name for name in self._shards.entries if is_scale(name) or _ROPE_TABLE.search(name)]
        others += zero_biases(self._quantization, self._shards)
        require_tensors(expected, self._shards.entries, [f"{HEAD}.weight", *others], self.name)
        if self._quantization.maker and set(self._layouts.values()) == {Plain()}:
            raise InputError(
                f"{self.name} declares {self._quantization.maker} quantization, but none of its weights is "
                "quantized. Export it with compressed weights, or remove the declaration."
            )

    def _mean_bits(self) -> float:
        modules = [module for module in self._shapes if module not in (EMBEDDING, HEAD)]
        sizes = [math.prod(self._shapes[module]) for module in modules]
        return fmean([self._layouts[module].form(self._shapes[module][1]).bits for module in modules], sizes)

    def _notes(self, untied: bool) -> Iterator[str]:
        rounded, kept, dequantized = [], [], []
        for module, layout in self._layouts.items():
            form = layout.form(self._shapes[module][1])
            if form.dequantized:
                dequantized.append(form.label)
            elif not isinstance(layout, Plain):
                kept.append(form.label)
            elif (dtype := self._shards.entries[f"{module}.weight"].dtype) != "BF16":
                rounded.append(dtype.replace("F", "fp"))
        yield from storage_notes(self.name, rounded=rounded, kept=kept, dequantized=dequantized)
        if self.declared.cache_scales and not self.declared.fp8_cache:
            yield f"{self.name} holds scales for an fp8 cache but declares none. kv_cache=fp8 uses them."
        if untied:
            yield f"{self.name}: the config ties the head, but the weights hold another one, which is used."
