"""A GGUF file's metadata -> a tokenizer that splits text as llama.cpp does.

The splitting patterns are transformers'. Its whole converter (5.27) departs from llama.cpp (build 9222) on
SentencePiece's leading spaces, `smollm`'s digits, the default start token, words that skip the merges,
DeepSeek-style control tokens, and special tokens that it adds past the vocabulary's end.
"""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from gates.checkpoint.files import first_line
from gates.checkpoint.tokenizer import SPACE, UnknownTokenizer
from gates.common.errors import InputError

SENTENCEPIECE = "llama"
"""What `tokenizer.ggml.model` calls SentencePiece."""
_PREFIX = "tokenizer.ggml."

_WHOLE_WORDS = ("llama-bpe", "llama3", "llama-v3", "tekken")
"""With these, a word that is in the vocabulary skips the merges, and a text gets a start token by default."""
_SINGLE_DIGITS = ("smollm", "refact")
"""GPT-2's pattern, after a split around each digit."""
SPLITTINGS = ("gpt-2", "qwen2", "deepseek-r1-qwen", "dbrx", "gpt-4o", *_SINGLE_DIGITS, *_WHOLE_WORDS)
_PHI3_NAMES, _PHI3_UNSTRIPPED = ("phi-3", "phi3"), ("<unk>", "<s>", "<|endoftext|>")
"""In a model with such a name, every special token but these swallows the white space after it."""


def gguf_tokens(metadata: Mapping[str, Any]) -> list[str]:
    """The file's tokens, in the order of their ids."""
    return metadata.get(f"{_PREFIX}tokens", [])


def gguf_vocabulary(metadata: Mapping[str, Any]) -> dict[str, int]:
    return {token: index for index, token in enumerate(gguf_tokens(metadata))}


def adds_spaces(metadata: Mapping[str, Any]) -> bool:
    """Whether llama.cpp puts a space before a text, and after each added token in it."""
    return metadata.get(f"{_PREFIX}model") == SENTENCEPIECE and metadata.get(
        f"{_PREFIX}add_space_prefix", True
    )


def gguf_tokenizer(metadata: Mapping[str, Any], source: str) -> PreTrainedTokenizerBase | None:
    keys = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    if not keys.get("tokens"):
        return None
    kind, splitting = keys.get("model"), keys.get("pre")
    if kind not in (SENTENCEPIECE, "gemma4") and (kind != "gpt2" or splitting not in SPLITTINGS):
        raise UnknownTokenizer(
            f"{source} has a tokenizer that is not supported ({_PREFIX}model={kind}, pre={splitting}). "
            "Give the original as model.path, and this file as policy.checkpoint."
        )
    try:
        return _build(keys, metadata)
    except ImportError:  # A broken install is no fault of the file.
        raise
    except Exception as error:  # The tokenizers library raises the base class.
        raise InputError(
            f"The tokenizer in {source} is damaged ({first_line(error)}). Convert the model again."
        ) from error


def chat_templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    """As transformers holds them: by name, where there are several."""
    key = "tokenizer.chat_template"
    named = {
        name.removeprefix(f"{key}."): text for name, text in metadata.items() if name.startswith(f"{key}.")
    }
    return {"default": metadata[key], **named} if named and key in metadata else metadata.get(key)


def _build(keys: Mapping[str, Any], metadata: Mapping[str, Any]) -> PreTrainedTokenizerBase:
    tokens = keys["tokens"]
    types = dict(zip(tokens, keys.get("token_type") or [TokenType.NORMAL] * len(tokens), strict=True))
    vocabulary = gguf_vocabulary(metadata)
    if keys["model"] == SENTENCEPIECE:
        keys = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True, **keys}
        tokenizer = _sentencepiece(keys, vocabulary, types)
    elif keys["model"] == "gemma4":
        keys = {**keys, "add_bos_token": True}
        tokenizer = _gemma4(keys, vocabulary)
    else:
        keys = {"add_bos_token": keys["pre"] in _WHOLE_WORDS, **keys}
        tokenizer = _byte_level(keys, vocabulary)
    strips = any(name in str(metadata.get("general.name")).lower() for name in _PHI3_NAMES)
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                normalized=False,
                special=kind != TokenType.USER_DEFINED,
                rstrip=strips and token not in _PHI3_UNSTRIPPED,
            )
            for token, kind in types.items()
            if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    ids = {role: keys[f"{key}_token_id"] for role, key in roles.items() if f"{key}_token_id" in keys}
    start, end = ([role] if keys.get(f"add_{role}_token") else [] for role in ("bos", "eos"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*start, "$A", *end], special_tokens=[(role, ids[role]) for role in start + end]
    )
    named = {f"{role}_token": tokens[index] for role, index in ids.items()}
    return TokenizersBackend(tokenizer_object=tokenizer, chat_template=chat_templates(metadata), **named)


def _byte_level(keys: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    merges = [tuple(merge.split(" ")) for merge in keys["merges"]]
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=keys["pre"] in _WHOLE_WORDS))
    if keys["pre"] in ("gpt-2", *_SINGLE_DIGITS):  # GPT-2's pattern is ByteLevel's own.
        patterns, as_gpt2 = [r"\p{N}"] if keys["pre"] in _SINGLE_DIGITS else [], True
    else:
        from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

        patterns, as_gpt2 = [GGUF_PRE_TOKENIZER_SPLITS[keys["pre"]]], False
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=as_gpt2)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(keys: Mapping[str, Any], vocabulary: dict[str, int], types: dict[str, int]) -> Tokenizer:
    """The file has no merges: any two pieces join, and the join with the best score goes first."""
    scores = dict(zip(keys["tokens"], keys["scores"], strict=True))
    pieces = sorted(
        (token for token in vocabulary if types[token] == TokenType.NORMAL), key=lambda t: -scores[t]
    )
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    unknown = keys["tokens"][keys["unknown_token_id"]]
    model = BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True)
    return _with_marked_spaces(model, prefixed=keys.get("add_space_prefix", True))


def _gemma4(keys: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    """Merges over whole lines of characters."""
    merges = [tuple(merge.split(" ")) for merge in keys["merges"]]
    tokenizer = _with_marked_spaces(BPE(vocabulary, merges, byte_fallback=True), prefixed=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("\n+"), "isolated")
    return tokenizer


def _with_marked_spaces(model: BPE, prefixed: bool) -> Tokenizer:
    tokenizer = Tokenizer(model)
    prefix = [normalizers.Prepend(SPACE)] if prefixed else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefixed))])
    return tokenizer
