"""A GGUF file's metadata -> what llama.cpp serves it with."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from gates.checkpoint.gguf.tokenizer import SENTENCEPIECE, chat_templates, gguf_vocabulary
from gates.checkpoint.serving import Serving
from gates.checkpoint.tokenizer import token_ids

_KEY = "tokenizer.ggml.{}_token_id"
# A token with one of these names ends a generation, whatever the metadata says.
_ENDS = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),
    *("<EOT>", "_<EOT>", "[EOT]", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|im_end|>", "<turn|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    "<|tool_response>",
)
# So do these three marks of fill-in-the-middle, which go by name where their key is missing.
_MARKS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
# A name ends nothing where all the names beside it do.
_EXCEPTIONS = (
    ("<|end|>", ("<|return|>", "<|call|>")),
    ("<|end|>", ("<|return|>", "<|calls|>")),
    ("<|end|>", ("<|flush|>", "<|call|>")),
    ("<|end|>", ("<|flush|>", "<|calls|>")),
    ("</s>", ("<|tool_response>",)),
)
_DEFAULTS = {
    "repetition_penalty": "penalty_repeat",
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "xtc_probability": "xtc_probability",
    "mirostat": "mirostat",
    "sequence": "sequence",
}
_SERVER_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_WITHOUT_TEXT = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED)


def gguf_serving(metadata: Mapping[str, Any], source: str) -> Serving:
    vocabulary = gguf_vocabulary(metadata)
    keys = [_KEY.format(role) for role in ("eos", "eot", "eom")]
    declared = token_ids([metadata[key] for key in keys if key in metadata], source)
    ends = {*declared, *(vocabulary[name] for name in _ENDS if name in vocabulary)}
    if metadata.get("tokenizer.ggml.model") == SENTENCEPIECE and keys[0] not in metadata:
        ends.add(2)  # SentencePiece's default
    for role, names in _MARKS.items():
        named = [vocabulary[name] for name in names if name in vocabulary]
        ends |= token_ids(metadata.get(_KEY.format(role), named[:1]), source)
    for name, others in _EXCEPTIONS:
        if all(each in vocabulary for each in (name, *others)):
            ends.discard(vocabulary[name])
    types = metadata.get("tokenizer.ggml.token_type")
    types = types if isinstance(types, list) else []
    return Serving(
        folder=None,
        declared_ends=declared,
        served_ends=frozenset(ends),
        defaults=_sampling(metadata),
        server_defaults=_SERVER_DEFAULTS,
        control_tokens=frozenset(token for token, kind in enumerate(types) if kind in _WITHOUT_TEXT),
        template=chat_templates(metadata),
    )


def _sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the file declares. It stores them in fp32, which keeps six digits."""
    declared = {name: metadata.get(f"general.sampling.{key}") for name, key in _DEFAULTS.items()}
    return {
        name: float(f"{value:.6g}") if isinstance(value, float) else value
        for name, value in declared.items()
        if value is not None
    }
