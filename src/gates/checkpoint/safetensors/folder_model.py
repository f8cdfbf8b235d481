"""What a model in a folder of safetensors offers, whichever engine reads its weights."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gates.checkpoint.base import Model
from gates.checkpoint.fingerprint import fingerprint_folder
from gates.checkpoint.safetensors.shards import Shards
from gates.checkpoint.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class FolderModel(Model):
    folder: Path
    _shards: Shards

    def fingerprint(self) -> str:
        return self._fingerprint

    def tokenizer(self) -> "PreTrainedTokenizerBase | None":
        return self._tokenizer

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint_folder(self.folder, self._shards.files)

    @cached_property
    def _tokenizer(self) -> "PreTrainedTokenizerBase | None":
        return load_tokenizer(self.folder)
