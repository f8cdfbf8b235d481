"""A folder of config.json and safetensors."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gates.checkpoint.architecture import describe, is_wrapper, text_keys, vector_sizes
from gates.checkpoint.base import Checkpoint, Model, storage_notes
from gates.checkpoint.files import fingerprint_files, read_json, read_optional_json
from gates.checkpoint.safetensors.layouts import Plain
from gates.checkpoint.safetensors.matrices import Matrices
from gates.checkpoint.safetensors.names import Names
from gates.checkpoint.safetensors.quantization import parse_quantization
from gates.checkpoint.safetensors.scales import is_scale, zero_biases
from gates.checkpoint.safetensors.shards import Shards
from gates.checkpoint.safetensors.stacks import unstacked
from gates.checkpoint.safetensors.wrappers import NOT_TEXT, rest_fingerprint, rest_note
from gates.checkpoint.serving import Serving, fingerprint_tokenizer, folder_serving
from gates.checkpoint.spec import EMBEDDING, HEAD
from gates.checkpoint.tensors import FLOATS, Expected, require_finite, require_tensors
from gates.checkpoint.tokenizer import load_tokenizer, read_end_tokens, token_ids
from gates.common.errors import InputError
from gates.formats.base import Weight

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CONFIG_FILES = ("config.json", "generation_config.json", "hf_quant_config.json")
_ROPE_TABLE = re.compile(r"\.rotary_emb\.inv_freq$")
_CPU = torch.device("cpu")


class FolderModel(Model):
    """What a model in such a folder offers, whichever engine reads its weights."""

    folder: Path
    _shards: Shards

    def fingerprint(self) -> str:
        return self._fingerprint

    def tokenizer(self) -> "PreTrainedTokenizerBase | None":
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
    def _tokenizer(self) -> "PreTrainedTokenizerBase | None":
        return load_tokenizer(self.folder)


class FolderCheckpoint(FolderModel, Checkpoint):
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        config = read_json(folder / "config.json")
        declared, self.context = describe(config, name)
        self.vocab_size, self.layer_count = declared.vocab_size, declared.layers
        self.end_tokens = read_end_tokens(folder) or token_ids(text_keys(config).get("eos_token_id"), name)
        self._quantization = parse_quantization(
            config, name, read_optional_json(folder / "hf_quant_config.json")
        )
        self._shards, wrapped = Shards(folder), is_wrapper(config)
        entries = self._shards.entries
        self.rest = self._shards.showing(
            {n: each for n, each in entries.items() if wrapped and NOT_TEXT.search(n)}
        )
        """A wrapper's other tensors."""
        text = {tensor: each for tensor, each in entries.items() if tensor not in self.rest.entries}
        self._text, stacks = unstacked(self._shards.showing(text))
        self.names = Names(declared.family, self._text.entries, wrapped)
        self.spec = replace(declared, tied_head=declared.tied_head and not self._has_own_head())
        self._matrices = Matrices(name, self.spec, self.names, self._text, stacks, self._quantization)
        self._check_tensors()
        self.quant_config, self.serving_issues = self._matrices.read_scales()
        self.stored_bits = {module: self._matrices.form(module).bits for module in self._matrices.places}
        self.notes = tuple(self._notes(untied=declared.tied_head != self.spec.tied_head))
        self.notes += (rest_note(name),) if wrapped else ()

    def matrix(self, module: str, device: torch.device) -> Weight:
        return self._matrices.read(self._stored_as(module), device)

    def encoded(self, module: str, device: torch.device) -> Weight:
        return self._matrices.read(self._stored_as(module), device, encoded=True)

    def encoded_bits(self, module: str) -> float:
        return self._matrices.encoded_bits(self._stored_as(module))

    def vector(self, name: str, device: torch.device) -> Tensor:
        return self._read(self.names.vector(name), device, torch.float32)

    def rest_fingerprint(self) -> str | None:
        return rest_fingerprint(self.rest)

    def _stored_as(self, module: str) -> str:
        return EMBEDDING if module == HEAD and self.spec.tied_head else module

    def _read(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        return require_finite(self._text.read(name, device).to(dtype), name, self.name)

    def _has_own_head(self) -> bool:
        """As in transformers, a stored head that differs from the embedding wins over the config's tie."""
        entries, head = self._text.entries, self.names.module(HEAD)
        names = (f"{head}.weight", f"{self.names.module(EMBEDDING)}.weight")
        if not all(name in entries and entries[name].dtype in FLOATS for name in names):
            return any(name.startswith((f"{head}.weight", f"{head}.qweight")) for name in entries)
        return not torch.equal(*(self._read(name, _CPU, torch.bfloat16) for name in names))

    def _check_tensors(self) -> None:
        expected = self._matrices.tensors()
        for name, size in vector_sizes(self.spec).items():
            expected[self.names.vector(name)] = Expected(FLOATS, ((size,),))
        others = [name for name in self._text.entries if is_scale(name) or _ROPE_TABLE.search(name)]
        others += [f"{self.names.module(HEAD)}.weight", *zero_biases(self._quantization, self._text)]
        require_tensors(expected, self._text.entries, others, self.name)
        if self._quantization.maker and set(map(self._matrices.layout, self._matrices.places)) == {Plain()}:
            raise InputError(
                f"{self.name} declares {self._quantization.maker} quantization, but none of its weights is "
                "quantized. Export it with compressed weights, or remove the declaration."
            )

    def _notes(self, untied: bool) -> Iterator[str]:
        rounded, kept, dequantized = [], [], []
        for module, place in self._matrices.places.items():
            form = self._matrices.form(module)
            if form.dequantized:
                dequantized.append(form.label)
            elif not isinstance(self._matrices.layout(module), Plain):
                kept.append(form.label)
            elif (dtype := self._text.entries[f"{place.module}.weight"].dtype) != "BF16":
                rounded.append(dtype.replace("F", "fp"))
        yield from storage_notes(self.name, rounded=rounded, kept=kept, dequantized=dequantized)
        if self.quant_config.cache_scales and not self.quant_config.fp8_cache:
            yield f"{self.name} holds scales for an fp8 cache but declares none. kv_cache=fp8 uses them."
        if untied:
            yield f"{self.name}: the config ties the head, but the weights hold another one, which is used."
