"""A folder of config.json and safetensors."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gates.checkpoint.architecture import describe
from gates.checkpoint.base import Checkpoint
from gates.checkpoint.files import read_json
from gates.checkpoint.fingerprint import fingerprint_folder
from gates.checkpoint.finite import require_finite
from gates.checkpoint.shards import Shards
from gates.checkpoint.spec import EMBEDDING, HEAD
from gates.checkpoint.tokenizer import load_tokenizer, read_end_tokens
from gates.formats import Bf16, Weight

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class FolderCheckpoint(Checkpoint):
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self._folder = name, folder
        self.spec, self.context = describe(read_json(folder / "config.json"), name)
        self.vocab_size, self.layer_count = self.spec.vocab_size, self.spec.layers
        self.end_tokens = read_end_tokens(folder)
        self._shards = Shards(folder)

    def matrix(self, module: str, device: torch.device) -> Weight:
        name = f"{EMBEDDING if module == HEAD and self.spec.tied_head else module}.weight"
        return Bf16(require_finite(self._shards.read(name, device).bfloat16(), name, self.name))

    def vector(self, name: str, device: torch.device) -> Tensor:
        return require_finite(self._shards.read(name, device).float(), name, self.name)

    def fingerprint(self) -> str:
        return self._fingerprint

    def tokenizer(self) -> "PreTrainedTokenizerBase | None":
        return self._tokenizer

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint_folder(self._folder, self._shards.files)

    @cached_property
    def _tokenizer(self) -> "PreTrainedTokenizerBase | None":
        return load_tokenizer(self._folder)
