"""A model's tokenizer and config with no weights: all that a run between two servers needs."""

from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from gates.checkpoint.apr.header import read_apr
from gates.checkpoint.apr.metadata import apr_serving, apr_tokenizer, respelled
from gates.checkpoint.base import Checkpoint, Model
from gates.checkpoint.files import is_apr, read_json
from gates.checkpoint.gguf.architecture import Hyperparameters
from gates.checkpoint.gguf.header import read_header
from gates.checkpoint.gguf.serving import gguf_serving
from gates.checkpoint.gguf.tokenizer import gguf_tokenizer, gguf_tokens
from gates.checkpoint.serving import Serving, folder_serving
from gates.checkpoint.tokenizer import load_tokenizer, read_end_tokens, token_ids
from gates.common.errors import InputError
from gates.common.hashing import digest

_UNLIMITED = 1 << 30


class BareModel(Model):
    """Of any family: the config is read as plain JSON, so transformers need not know it."""

    width: int | None

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        read = self._from_folder if path.is_dir() else self._from_apr if is_apr(path) else self._from_gguf
        config = read(path)
        if (vocab_size := _first(config, "vocab_size", "padded_vocab_size")) is None:
            raise InputError(f"{name} does not give its vocab_size. Set model.path to the original model.")
        self.vocab_size = vocab_size
        self.layer_count = _first(config, "num_hidden_layers", "n_layer", "num_layers", "block_count") or 0
        lengths = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length")
        self.context = _first(config, *lengths) or _UNLIMITED
        self.width = _first(config, "hidden_size", "n_embd", "d_model", "embedding_length")
        self.fingerprint = cache(partial(digest, config))

    def serving(self) -> Serving:
        return self._serving

    def _from_folder(self, folder: Path) -> dict[str, Any]:
        config = read_json(folder / "config.json")
        if isinstance(text := config.get("text_config"), dict):
            config |= text
        self.tokenizer = cache(partial(load_tokenizer, folder))
        self.end_tokens = read_end_tokens(folder) or token_ids(config.get("eos_token_id"), self.name)
        self._serving = folder_serving(folder, self.end_tokens)
        return config

    def _from_apr(self, path: Path) -> dict[str, Any]:
        metadata, _ = read_apr(path)
        self.tokenizer = cache(partial(apr_tokenizer, metadata, self.name))
        self._serving = apr_serving(metadata, self.name)
        self.end_tokens = self._serving.served_ends
        return respelled(metadata)

    def _from_gguf(self, path: Path) -> dict[str, Any]:
        metadata, tensors = read_header(path)
        self.tokenizer = cache(partial(gguf_tokenizer, metadata, self.name))
        self._serving = gguf_serving(metadata, self.name)
        self.end_tokens = self._serving.served_ends
        params = Hyperparameters(metadata, tensors, self.name)
        return {"vocab_size": len(gguf_tokens(metadata))} | params.values


def width_of(model: Model) -> int | None:
    """Its hidden size, where that is known."""
    if isinstance(model, Checkpoint):
        return model.spec.hidden_size
    return model.width if isinstance(model, BareModel) else None


def _first(config: Mapping[str, Any], *keys: str) -> int | None:
    return next((config[key] for key in keys if type(config.get(key)) is int and config[key] > 0), None)
