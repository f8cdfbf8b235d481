"""A folder's tokenizer and end tokens."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from gates.checkpoint.files import first_line, read_optional_json, refuse_foreign
from gates.common.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
SPACE = "▁"
"""SentencePiece's mark for a space."""
TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE_FILE,
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


class UnknownTokenizer(InputError):
    """One that may be intact, but that cannot be built here."""


def load_tokenizer(folder: Path) -> "PreTrainedTokenizerBase | None":
    """None where the folder has no vocabulary, for which transformers would make up an empty one."""
    vocabulary = next((folder / name for name in _VOCABULARIES if (folder / name).exists()), None)
    if vocabulary is None:
        return None
    refuse_foreign(vocabulary)
    from transformers import AutoTokenizer

    try:
        # With mistral-common installed, a tekken.json would else win over these files and their template.
        return AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True, mistral_format=False
        )
    except Exception as error:  # The tokenizers library raises the base class.
        raise InputError(
            f"Cannot load the tokenizer in {folder} ({first_line(error)}). "
            f"It needs an intact {vocabulary.name}; a checkpoint's own code is never run."
        ) from error


def read_end_tokens(folder: Path) -> frozenset[int]:
    """Every `eos_token_id` of config.json and generation_config.json."""
    paths = (folder / "config.json", folder / "generation_config.json")
    return frozenset().union(*(token_ids(read_optional_json(p).get("eos_token_id"), str(p)) for p in paths))


def token_ids(value: object, source: str) -> frozenset[int]:
    ids: list[Any] = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        raise InputError(f"{source} has eos_token_id={value!r}. It must be a token id or a list of them.")
    return frozenset(ids)
