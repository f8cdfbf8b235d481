"""An APR file's JSON -> the keys of a config.json, a tokenizer, and what a runtime is told."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from gates.checkpoint.families import FAMILIES, choose_family
from gates.checkpoint.gguf.config import mixture_config
from gates.checkpoint.gguf.tokenizer import SENTENCEPIECE, gguf_tokenizer
from gates.checkpoint.serving import Serving
from gates.checkpoint.tokenizer import UnknownTokenizer, token_ids
from gates.common.errors import InputError

# A key of config.json -> its spellings here. The first that a file has counts.
_SPELLINGS = {
    "model_type": ("hf_model_type", "architecture", "model_type"),
    "vocab_size": ("vocab_size", "n_vocab"),
    "hidden_size": ("hidden_size", "hidden_dim", "d_model", "n_embd"),
    "intermediate_size": ("intermediate_size", "ffn_dim", "intermediate_dim", "n_inner"),
    "num_hidden_layers": ("num_layers", "num_hidden_layers", "n_layers", "n_layer"),
    "num_attention_heads": ("num_heads", "num_attention_heads", "n_heads", "n_head"),
    "num_key_value_heads": ("num_kv_heads", "num_key_value_heads", "n_kv_heads"),
    "head_dim": ("head_dim",),
    "max_position_embeddings": ("max_position_embeddings", "max_seq_len", "context_length", "n_ctx"),
    "rope_theta": ("rope_theta",),
    "rms_norm_eps": ("rms_norm_eps",),
}
_OPTIONAL = ("model_type", "num_key_value_heads", "head_dim")
# `tokenizer.KEY` here -> `tokenizer.ggml.KEY` in a GGUF file.
_TOKENIZER = {"vocabulary": "tokens", "pre_type": "pre"} | {
    key: key
    for key in (
        *("merges", "scores", "token_type", "add_bos_token"),
        *("bos_token_id", "eos_token_id", "padding_token_id"),
    )
}


def respelled(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The architecture's keys that the file has, as config.json spells them."""
    return {name: metadata[key] for name, keys in _SPELLINGS.items() for key in keys[::-1] if key in metadata}


def apr_config(metadata: Mapping[str, Any], routed: bool, source: str) -> dict[str, Any]:
    """All but what the tensors tell. A missing theta gets no default, as a runtime's might be another."""
    keys = respelled(metadata)
    architecture = str(keys.get("model_type")).lower()
    candidates = [name for name, family in FAMILIES.items() if architecture in family.apr_names]
    if not candidates:
        known = sorted({name for family in FAMILIES.values() for name in family.apr_names})
        raise InputError(
            f"{source} has the architecture {architecture}, and APR is read only for {', '.join(known)}. "
            "Run the model's safetensors."
        )
    for name, (key, *_) in _SPELLINGS.items():
        if name not in _OPTIONAL:
            _positive(keys.get(name), key, source)
    routed = routed or bool(metadata.get("num_experts"))
    keys["model_type"] = choose_family(candidates, routed)
    family = FAMILIES[keys["model_type"]]

    def positive(key: str) -> int:
        return _positive(metadata.get(key), key, source)

    if family.experts == "always":  # aprender routes every layer, and its experts' weights sum to one.
        keys |= mixture_config(positive("num_experts"), positive("num_experts_per_tok"))
    elif routed:
        raise InputError(
            f"{source} has experts, but the architecture {architecture} has none. Import it again."
        )
    keys |= family.apr_config(positive)
    theta = keys.pop("rope_theta")
    return keys | {
        "rope_parameters": {"rope_type": "default", "rope_theta": theta},
        "bos_token_id": None,
        "eos_token_id": None,
    }


def _positive(value: Any, key: str, source: str) -> Any:
    if type(value) not in (int, float) or not value > 0:
        raise InputError(
            f"{source} has no positive number for {key}. Import the model again, from its safetensors and "
            "its config.json."
        )
    return value


def apr_tokens(metadata: Mapping[str, Any], source: str) -> list[str]:
    tokens = metadata.get("tokenizer.vocabulary", [])
    if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
        raise InputError(f"tokenizer.vocabulary in {source} is not a list of texts. Import the model again.")
    return tokens


def apr_tokenizer(metadata: Mapping[str, Any], source: str) -> PreTrainedTokenizerBase | None:
    """That of the GGUF file from which it was imported. Nothing that is missing is guessed."""
    if not apr_tokens(metadata, source):
        return None
    if missing := _missing(metadata):
        raise UnknownTokenizer(
            f"The tokenizer in {source} is not complete: it lacks {', '.join(missing)}. "
            "Give the original as model.path, and this file as policy.checkpoint."
        )
    keys = {theirs: metadata.get(f"tokenizer.{ours}") for ours, theirs in _TOKENIZER.items()}
    keys["model"] = _kind(metadata)
    as_gguf = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    return gguf_tokenizer(as_gguf | {"tokenizer.chat_template": _template(metadata)}, source)


def apr_serving(metadata: Mapping[str, Any], source: str) -> Serving:
    ends, template = token_ids(metadata.get("tokenizer.eos_token_id"), source), _template(metadata)
    return Serving(
        folder=None,
        declared_ends=ends,
        served_ends=ends,
        defaults={},
        template=template,
        one_end=True,
        template_unknown=template is None and bool(_missing(metadata)),
    )


def _kind(metadata: Mapping[str, Any]) -> str:
    kind = str(metadata.get("tokenizer.model", metadata.get("tokenizer.model_type"))).lower()
    return "gpt2" if kind == "bpe" else kind


def _missing(metadata: Mapping[str, Any]) -> list[str]:
    needed = (
        ("token_type", "scores") if _kind(metadata) == SENTENCEPIECE else ("token_type", "merges", "pre_type")
    )
    return [f"tokenizer.{key}" for key in needed if not metadata.get(f"tokenizer.{key}")]


def _template(metadata: Mapping[str, Any]) -> str | None:
    template = metadata.get("chat_template") or metadata.get("tokenizer.chat_template")
    return str(template) if template else None
