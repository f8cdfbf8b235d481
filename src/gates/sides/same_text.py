"""Whether the candidate's files turn an answer's ids into the same text as the baseline's do."""

import re
from collections.abc import Iterator

from transformers import PreTrainedTokenizerBase

from gates.checkpoint.serving import Serving
from gates.common.text import quoted
from gates.results.artifact import ArtifactDifference

_CONTROL_BY_NAME = re.compile(r"<\|.*\|>|<｜.*｜>|<2mass>|\[@BOS@\]")
"""llama.cpp's converter makes a control token of each added token with such a name."""
_FILLER = re.compile(r"(?<![a-z])(pad|unused|mask|reserved)(?![a-z])", re.IGNORECASE)
"""The name of an added token that a model never writes."""
_PART_OF_ANSWER = re.compile(r"think|thought|reason|solution|answer", re.IGNORECASE)
_DECODED_AT_ONCE, _SHOWN = 1024, 4


def hidden_tokens(serving: Serving, tokenizer: PreTrainedTokenizerBase | None) -> set[int]:
    """The tokens that a server leaves out of an answer's text."""
    if serving.control_tokens is not None:
        return {*serving.control_tokens, *serving.served_ends}
    if tokenizer is None:
        return set()
    special = (token for token, added in tokenizer.added_tokens_decoder.items() if added.special)
    return {*special, *tokenizer.all_special_ids, *serving.served_ends}


def vanished_tokens(
    tokenizer: PreTrainedTokenizerBase, newly_hidden: set[int], gguf: bool
) -> Iterator[ArtifactDifference]:
    """`tokenizer` is the baseline's, and `gguf` says that the candidate is such a file."""
    added, template = tokenizer.added_tokens_decoder, str(tokenizer.chat_template)

    def harmless(token: int, name: str) -> bool:
        if token not in added:
            return False
        if gguf and _CONTROL_BY_NAME.fullmatch(name):
            # llama-server finds the tags of reasoning and tools in the template, and keeps their text.
            return name in template or not _PART_OF_ANSWER.search(name)
        return bool(_FILLER.search(name))

    names = sorted((token, name) for name, token in tokenizer.get_vocab().items() if token in newly_hidden)
    if lost := [f"{token} {name}" for token, name in names if not harmless(token, name)]:
        more = f" and {len(lost) - _SHOWN:,} more" if len(lost) > _SHOWN else ""
        yield {
            "name": "special_tokens",
            "summary": f"The candidate makes {'control' if gguf else 'special'} tokens of "
            f"{', '.join(lost[:_SHOWN])}{more}, so a server drops their text, which the baseline keeps.",
        }


def decoding_differences(
    ours: PreTrainedTokenizerBase, theirs: PreTrainedTokenizerBase, tokens: list[int]
) -> Iterator[ArtifactDifference]:
    """Compares the text of each of `tokens`. `ours` is the baseline's tokenizer."""

    def texts(ids: list[int]) -> list[str]:
        """After a letter, since a decoder may strip the space at the start of a text."""
        return [
            str(each.decode([*letter, *ids], clean_up_tokenization_spaces=False)) for each in (ours, theirs)
        ]

    letter = ours.encode("a", add_special_tokens=False)
    chunks = (tokens[start : start + _DECODED_AT_ONCE] for start in range(0, len(tokens), _DECODED_AT_ONCE))
    for token in (token for chunk in chunks if len(set(texts(chunk))) > 1 for token in chunk):
        expected, found = texts([token])
        if found != expected:
            yield {
                "name": "detokenizer",
                "summary": f"The candidate's tokenizer decodes the ids {[*letter, token]} as "
                f"{quoted(found)}, and the baseline's as {quoted(expected)}.",
            }
            return
