"""What a checkpoint's files tell a server, besides the weights and the tokenizer."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gates.checkpoint.files import fingerprint_files, read_json, read_optional_json
from gates.checkpoint.tokenizer import TEMPLATE_FILE, TOKENIZER_FILES, token_ids
from gates.common.hashing import digest


@dataclass(frozen=True)
class Serving:
    folder: Path | None
    """None for a GGUF or APR file."""
    declared_ends: frozenset[int]
    """The end tokens that any of the files lists."""
    served_ends: frozenset[int]
    """The tokens at which a server stops: llama.cpp for a GGUF file, and vLLM for a folder.

    vLLM also stops at the tokenizer's `eos_token`, which need not be listed here.
    """
    defaults: dict[str, Any]
    """The sampling settings that the files declare, under the keys of generation_config.json."""
    template: str | dict[str, str] | None
    """The chat template, for where the tokenizer cannot be loaded."""
    server_defaults: dict[str, float] = field(default_factory=dict)
    """What the server takes for a setting that is not declared, where that is not the neutral value."""
    control_tokens: frozenset[int] | None = None
    """The tokens for which llama.cpp writes no text. None where the tokenizer's special tokens tell it."""
    truncation: int | None = None
    """The length at which the tokenizer's file cuts a text."""
    float16: bool = False
    """A server computes in float16 unless it is told otherwise."""
    mlp_width: int | None = None
    one_end: bool = False
    """The format has room for one end token, and a runtime may know more."""
    template_unknown: bool = False
    """The template is missing because none is ever written, so a runtime picks its own."""

    @property
    def gguf(self) -> bool:
        """Whether its tokenizer is stored in GGUF's way, as an APR file's is too."""
        return self.folder is None


def folder_serving(folder: Path, end_tokens: frozenset[int]) -> Serving:
    config, generation = read_json(folder / "config.json"), folder / "generation_config.json"
    config = (config.get("text_config") or {}) | {
        key: each for key, each in config.items() if each is not None
    }
    # vLLM turns to config.json only where the other file is missing.
    defaults = read_json(generation) if generation.exists() else config | {"eos_token_id": list(end_tokens)}
    template = folder / TEMPLATE_FILE
    return Serving(
        folder=folder,
        declared_ends=end_tokens,
        served_ends=token_ids(defaults.get("eos_token_id"), str(generation)),
        defaults=defaults,
        template=template.read_text("utf-8", "replace") if template.exists() else None,
        truncation=(read_optional_json(folder / "tokenizer.json").get("truncation") or {}).get("max_length"),
        float16=config.get("dtype", config.get("torch_dtype")) in ("float16", "half"),
        mlp_width=config.get("intermediate_size"),
    )


def fingerprint_tokenizer(folder: Path) -> str:
    """A hash of the tokenizer's and the templates' files, names included."""
    files = sorted(file for pattern in TOKENIZER_FILES for file in folder.glob(pattern))
    return digest([[file.relative_to(folder).as_posix() for file in files], fingerprint_files(files)])
