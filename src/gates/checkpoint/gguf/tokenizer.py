"""A GGUF file's metadata -> a tokenizer that splits text as llama.cpp does.

transformers has such a converter, but it ignores `tokenizer.ggml.pre`, and so gives other tokens.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from gates.checkpoint.files import first_line
from gates.common.errors import InputError

_PREFIX = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "▁"


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False
    """A word that is in the vocabulary skips the merges."""
    adds_start: bool = False


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _Splitting((rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}",), True, True)
_QWEN2 = _Splitting((rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}",))
SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2,)),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "tekken": _Splitting((rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}",), True, True),
}


def gguf_tokenizer(metadata: Mapping[str, Any], source: str) -> PreTrainedTokenizerBase | None:
    keys = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    if not keys.get("tokens"):
        return None
    kind, splitting = keys.get("model"), keys.get("pre")
    if kind != "llama" and (kind != "gpt2" or splitting not in SPLITTINGS):
        raise InputError(
            f"{source} has a tokenizer that is not supported ({_PREFIX}model={kind}, pre={splitting}). "
            "Give the original as model.path, and this file as policy.checkpoint."
        )
    try:
        return _build(keys, metadata.get("tokenizer.chat_template"))
    except Exception as error:  # The tokenizers library raises the base class.
        raise InputError(
            f"The tokenizer in {source} is damaged ({first_line(error)}). Convert the model again."
        ) from error


def _build(keys: Mapping[str, Any], chat_template: str | None) -> PreTrainedTokenizerBase:
    tokens = keys["tokens"]
    types = dict(zip(tokens, keys.get("token_type") or [_NORMAL] * len(tokens), strict=True))
    vocabulary = {token: index for index, token in enumerate(tokens)}
    if keys["model"] == "llama":
        keys = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True, **keys}
        tokenizer = _sentencepiece(keys, vocabulary, types)
    else:
        keys = {"add_bos_token": SPLITTINGS[keys["pre"]].adds_start, **keys}
        tokenizer = _byte_level(keys, vocabulary)
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != _USER_DEFINED)
            for token, kind in types.items()
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    ids = {role: keys[f"{key}_token_id"] for role, key in roles.items() if f"{key}_token_id" in keys}
    start, end = ([role] if keys.get(f"add_{role}_token") else [] for role in ("bos", "eos"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*start, "$A", *end], special_tokens=[(role, ids[role]) for role in start + end]
    )
    named = {f"{role}_token": tokens[index] for role, index in ids.items()}
    return TokenizersBackend(tokenizer_object=tokenizer, chat_template=chat_template, **named)


def _byte_level(keys: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    splitting = SPLITTINGS[keys["pre"]]
    merges = [tuple(merge.split(" ")) for merge in keys["merges"]]
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(keys: Mapping[str, Any], vocabulary: dict[str, int], types: dict[str, int]) -> Tokenizer:
    """The file has no merges: any two pieces join, and the join with the best score goes first."""
    scores = dict(zip(keys["tokens"], keys["scores"], strict=True))
    pieces = sorted((token for token in vocabulary if types[token] == _NORMAL), key=lambda t: -scores[t])
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    unknown = keys["tokens"][keys["unknown_token_id"]]
    tokenizer = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    prefixed = keys.get("add_space_prefix", True)
    prefix = [normalizers.Prepend(_SPACE)] if prefixed else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefixed))])
    return tokenizer
