"""A folder of config.json and safetensors."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gates.checkpoint.architecture import describe, is_wrapper, text_keys, vector_sizes
from gates.checkpoint.base import Checkpoint, Model, storage_notes
from gates.checkpoint.families import FAMILIES
from gates.checkpoint.files import fingerprint_files, read_json
from gates.checkpoint.quant_config import QuantConfig
from gates.checkpoint.safetensors.drafts import draft_modules, draft_tensors
from gates.checkpoint.safetensors.fused import RowRange, part_of, splits_tiles
from gates.checkpoint.safetensors.layouts import Form, Plain
from gates.checkpoint.safetensors.matrices import MatrixReader
from gates.checkpoint.safetensors.names import Names
from gates.checkpoint.safetensors.quantization import parse_quantization
from gates.checkpoint.safetensors.scales import ScaleReader, is_scale, zero_biases
from gates.checkpoint.safetensors.shards import Shards
from gates.checkpoint.safetensors.stacks import unstacked
from gates.checkpoint.safetensors.vllm import serving_issues
from gates.checkpoint.serving import Serving, fingerprint_tokenizer, folder_serving
from gates.checkpoint.spec import EMBEDDING, HEAD
from gates.checkpoint.tensors import FLOATS, Expected, require_finite, require_tensors
from gates.checkpoint.tokenizer import load_tokenizer, read_end_tokens, token_ids
from gates.common.hashing import digest
from gates.formats.base import Weight
from gates.formats.bf16 import Bf16
from gates.formats.block_fp8 import BlockFp8

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NOT_TEXT = re.compile(r"(^|\.)(vision\w*|visual|audio\w*|embed_(vision|audio)|\w*projector|connector)\.")
"""The tensors of a multimodal checkpoint that lie outside its text decoder. No prompt runs them."""
_CONFIG_FILES = ("config.json", "generation_config.json", "hf_quant_config.json")
_ROPE_TABLE = re.compile(r"\.rotary_emb\.inv_freq$")
_CPU = torch.device("cpu")


class FolderModel(Model):
    """What a model in such a folder offers, whichever engine reads its weights."""

    folder: Path
    draft_modules: frozenset[str]
    """The modules of the drafting head (`mtp`) that its config declares and its files hold."""
    _shards: Shards

    def fingerprint(self) -> str:
        return self._fingerprint

    def tokenizer(self) -> "PreTrainedTokenizerBase | None":
        return self._tokenizer

    def serving(self) -> Serving:
        return folder_serving(self.folder, self.end_tokens)

    def tokenizer_fingerprint(self) -> str:
        return fingerprint_tokenizer(self.folder)

    def rest_fingerprint(self) -> str | None:
        """Hashes the tensors' values in bf16, and not their names, which differ by version."""
        hashes = []
        for name in self._outside_decoder():
            values = self._shards.read(name, _CPU).bfloat16().flatten()
            if name.endswith("norm.weight"):
                # Some norms multiply by 1 + weight. llm-compressor rounds that sum, and subtracts 1 again.
                values = values + 1
            hashes.append(hashlib.sha256(values.view(torch.uint8).numpy().data).hexdigest())
        return digest(sorted(hashes)) if hashes else None

    def _outside_decoder(self) -> Iterable[str]:
        return filter(NOT_TEXT.search, self._shards.entries)

    def _wrapper_note(self) -> str:
        return f"{self.name}: only its text decoder ran. The rest, such as vision, was not judged."

    @cached_property
    def _fingerprint(self) -> str:
        configs = [self.folder / name for name in _CONFIG_FILES if (self.folder / name).exists()]
        return fingerprint_files([*configs, *self._shards.files])

    @cached_property
    def _tokenizer(self) -> "PreTrainedTokenizerBase | None":
        return load_tokenizer(self.folder)


def lost_draft_modules(baseline: Model, candidate: Model) -> frozenset[str]:
    """The modules of the baseline's drafting head that the candidate lacks. Only folders hold such a head."""
    before, after = (
        each.draft_modules if isinstance(each, FolderModel) else frozenset() for each in (baseline, candidate)
    )
    return before - after


class FolderCheckpoint(FolderModel, Checkpoint):
    """A folder under the decoder's names, whether it stores its matrices alone, fused or stacked."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        config = read_json(folder / "config.json")
        declared, self.context = describe(config, name)
        self.vocab_size, self.layer_count = declared.vocab_size, declared.layers
        self.end_tokens = read_end_tokens(folder) or token_ids(text_keys(config).get("eos_token_id"), name)
        quantization = parse_quantization(config, name, folder)
        self._shards, wrapped = Shards(folder), is_wrapper(config)
        entries = self._shards.entries
        drafts = draft_tensors(config, entries)
        self.draft_modules = draft_modules(config, entries)
        self.rest = self._shards.showing(
            {n: each for n, each in entries.items() if n in drafts or (wrapped and NOT_TEXT.search(n))}
        )
        """The tensors that no prompt runs: a wrapper's towers, and a drafting head."""
        text = {tensor: each for tensor, each in entries.items() if tensor not in self.rest.entries}
        self._text, stacks = unstacked(self._shards.showing(text))
        self.names = Names(declared.family, self._text.entries, wrapped)
        self.spec = replace(declared, tied_head=declared.tied_head and not self._has_own_head())
        self._rows = self.names.row_ranges(self.spec)
        shapes = {rows.module: rows.shape for rows in self._rows.values()}
        aliases: dict[str, list[str]] = {}
        for module, rows in self._rows.items():
            aliases.setdefault(rows.module, self.names.aliases(module))
        routers = {rows.module for module, rows in self._rows.items() if module.endswith(".router")}
        self._matrices = MatrixReader(name, self._text, stacks, quantization, aliases, routers, shapes)
        self._scaled_by_row = {
            rows.module
            for rows in self._rows.values()
            if splits_tiles(self._matrices.layout(rows.module), rows)
        }
        self._check_tensors()
        sites = {
            self._rows[m].module: site for m, site in self.spec.module_sites().items() if m in self._rows
        }
        self.quant_config = self._read_quant_config(ScaleReader(self._matrices, sites))
        self.serving_issues = serving_issues(self._matrices, shapes, routers, FAMILIES[declared.family])
        self.stored_bits = {module: self._form(module).bits for module in self._rows}
        self.notes = tuple(self._notes(untied=declared.tied_head != self.spec.tied_head))
        self.notes += (self._wrapper_note(),) if wrapped else ()

    @property
    def all_bf16(self) -> bool:
        """Whether every matrix is stored in bf16, so that none is quantized or rounded as it is read."""
        stored = (self._text.entries.get(f"{rows.module}.weight") for rows in self._rows.values())
        return all(entry and entry.dtype == "BF16" for entry in stored)

    def matrix(self, module: str, device: torch.device) -> Weight:
        return self._read_matrix(module, device, encoded=False)

    def encoded(self, module: str, device: torch.device) -> Weight:
        return self._read_matrix(module, device, encoded=True)

    def encoded_bits(self, module: str) -> float:
        return self._matrices.encoded_bits(self._rows_of(module).module)

    def vector(self, name: str, device: torch.device) -> Tensor:
        return self._read(self.names.vector(name), device, torch.float32)

    def _rows_of(self, module: str) -> RowRange:
        return self._rows[EMBEDDING if module == HEAD and self.spec.tied_head else module]

    def _form(self, module: str) -> Form:
        stored = self._rows[module].module
        return (
            Form(BlockFp8.name, BlockFp8.bits)
            if stored in self._scaled_by_row
            else self._matrices.form(stored)
        )

    def _read_matrix(self, module: str, device: torch.device, encoded: bool) -> Weight:
        rows = self._rows_of(module)
        if self._matrices.layout(rows.module) == Plain():
            name = f"{rows.module}.weight"
            # Rounded first, because the largest fp32 values are infinite in bf16.
            values = self._text.read(name, device, (rows.start, rows.stop)).bfloat16()
            return Bf16(require_finite(values, name, self.name))
        whole = self._matrices.read(rows.module, device, encoded and rows.is_whole)
        return part_of(whole, rows, rows.module in self._scaled_by_row)

    def _read_quant_config(self, scales: ScaleReader) -> QuantConfig:
        stored = scales.quant_config(self.spec.heads, [each.kv_heads for each in self.spec.attention])
        matrices = {
            module: replace(stored.matrices[self._rows[module].module], format=self._form(module).label)
            for module in self.spec.module_sites()
            if module in self._rows
        }
        return replace(stored, matrices=matrices)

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
        expected = self._matrices.tensors(self._matrices.shapes)
        for name, size in vector_sizes(self.spec).items():
            expected[self.names.vector(name)] = Expected(FLOATS, ((size,),))
        others = [name for name in self._text.entries if is_scale(name) or _ROPE_TABLE.search(name)]
        others += [f"{self.names.module(HEAD)}.weight", *zero_biases(self._matrices)]
        require_tensors(expected, self._text.entries, others, self.name)
        self._matrices.require_some_quantized()

    def _notes(self, untied: bool) -> Iterator[str]:
        rounded, kept, dequantized = [], [], []
        for module, rows in self._rows.items():
            form = self._form(module)
            if form.dequantized:
                dequantized.append(form.label)
            elif self._matrices.layout(rows.module) != Plain():
                kept.append(form.label)
            elif (dtype := self._text.entries[f"{rows.module}.weight"].dtype) != "BF16":
                rounded.append(dtype.replace("F", "fp"))
        yield from storage_notes(self.name, rounded=rounded, kept=kept, dequantized=dequantized)
        if self.quant_config.cache_scales and not self.quant_config.fp8_cache:
            yield f"{self.name} holds scales for an fp8 cache but declares none. kv_cache=fp8 uses them."
        if untied:
            yield f"{self.name}: the config ties the head, but the weights hold another one, which is used."
