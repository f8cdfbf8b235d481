"""Whether another source of ids, a checkpoint's tokenizer or a server's, gives those of the baseline.

The splitting, the start token and the template are each compared by themselves, so that one difference
never stands in for another.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, Protocol

from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from gates.checkpoint.tokenizer import SPACE
from gates.common.errors import InputError
from gates.common.text import quoted
from gates.prompts import Request, is_templated, rendered, tokens_of
from gates.prompts.request import text_of
from gates.prompts.template import TEMPLATE_DATE
from gates.results.artifact import ArtifactDifference
from gates.sides.probes import CONVERSATIONS, HARD_TEXTS, UNPORTABLE_TEXTS

SHOWN = 8
"""The ids that a message shows of each side."""


class IdSource(Protocol):
    def text_ids(self, text: str, add_special: bool) -> list[int]:
        """Special tokens in `text` are read as such. `add_special` adds those around a plain text."""

    def chat_ids(self, request: Request) -> list[int]:
        """Raises `InputError` where the template refuses the request."""


@dataclass(frozen=True)
class TokenizerIds:
    tokenizer: PreTrainedTokenizerBase

    def text_ids(self, text: str, add_special: bool) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=add_special, verbose=False)

    def chat_ids(self, request: Request) -> list[int]:
        return tokens_of(request, self.tokenizer)


class _Mismatch(NamedTuple):
    where: str
    expected: list[int]
    found: list[int] | InputError
    text: str = ""


def id_differences(
    tokenizer: PreTrainedTokenizerBase,
    other: IdSource,
    requests: Sequence[Request],
    *,
    portable: bool = False,
    dates: Sequence[datetime] = (TEMPLATE_DATE,),
) -> list[ArtifactDifference]:
    """Compares `other` with the baseline's `tokenizer`, on `requests` and on the built-in probes.

    Set `portable` where just one side splits as llama.cpp does. The other's template may print any of
    `dates`.
    """
    own = TokenizerIds(tokenizer)
    texts = {text: f"the text {quoted(text[:24])}" for text in _hard_texts(tokenizer, portable)}
    chats: list[_Mismatch] = []
    for request in (*requests, *CONVERSATIONS):
        if request.tokens is not None or not (forms := _forms(request, tokenizer, dates)):
            continue
        texts.setdefault(forms[0], request.where)
        # The other's own splitting of the baseline's text, so that only the templates can differ.
        add_special = not is_templated(request, tokenizer) and not _has_start(forms[0], tokenizer)
        if request.chat:
            chats += _chat_mismatch(request, other, [other.text_ids(form, add_special) for form in forms])
    splits = [
        _Mismatch(where, expected, found, text)
        for text, where in texts.items()
        if (expected := own.text_ids(text, False)) != (found := other.text_ids(text, False))
    ]
    if portable and splits:
        ours, theirs = _converted_splits(own), _converted_splits(other)
        splits = [
            each
            for each in splits
            if each.found not in ours(each.text) and each.expected not in theirs(each.text)
        ]
    differences = [
        *_difference("tokenizer", "tokenizer", splits, tokenizer),
        *_difference("chat_template", "chat template", chats, tokenizer),
    ]
    if (before := _frame(own)) != (after := _frame(other)):
        summary = f"The candidate's tokenizer makes {after} of a plain text, and the baseline's {before}."
        differences.append({"name": "start_token", "summary": summary})
    return differences


def _hard_texts(tokenizer: PreTrainedTokenizerBase, portable: bool) -> list[str]:
    """The built-in texts, and one of all the tokenizer's added tokens, which must stay whole."""
    added = [token.content for _, token in sorted(tokenizer.added_tokens_decoder.items())]
    if portable:  # Gemma adds runs of SentencePiece's mark for a space, which GGUF stores as real spaces.
        added = [token for token in added if token.strip(f"{SPACE} ")]
    unportable = [*UNPORTABLE_TEXTS, *(f"a {token} b{token}c" for token in added[:3])]
    return [*HARD_TEXTS, *filter(None, ["".join(added)]), *([] if portable else unportable)]


def _converted_splits(source: IdSource) -> Callable[[str], list[list[int]]]:
    """For a folder's tokenizer, the ways in which a faithful GGUF conversion may split a text.

    llama.cpp follows the files as they are written, where a class of transformers may replace their rules.
    """
    if not isinstance(source, TokenizerIds) or not source.tokenizer.name_or_path:
        return lambda text: []
    tokenizer, folder = source.tokenizer, Path(source.tokenizer.name_or_path)
    ways: list[Callable[[str], list[int]]] = []
    if has_json := (folder / "tokenizer.json").exists():
        written = Tokenizer.from_file(str(folder / "tokenizer.json"))
        written.no_truncation()
        written.no_padding()
        ways.append(lambda text: written.encode(text, add_special_tokens=False).ids)
    if isinstance(tokenizer, TokenizersBackend) and tokenizer.tokenize("a")[:1] in ([SPACE], [f"{SPACE}a"]):
        model = tokenizer.backend_tokenizer.model

        def with_space(part: str) -> list[int]:
            return [token.id for token in model.tokenize(SPACE + part.replace(" ", SPACE))]

        ways.append(partial(_part_by_part, tokenizer, with_space))
        if not has_json and (file := folder / "tokenizer.model").exists():
            ways.append(partial(_part_by_part, tokenizer, SentencePieceProcessor(str(file)).encode))
    return lambda text: [way(text) for way in ways]


def _part_by_part(tokenizer: TokenizersBackend, encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Encodes each stretch between added tokens as a text of its own, as llama.cpp does.

    SentencePiece thus puts its leading space after every added token, and no key of GGUF can stop that.
    """
    whole = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    added, ids, done = tokenizer.added_tokens_decoder, [], 0
    for token, (start, end) in zip(whole.input_ids, whole.offset_mapping, strict=True):
        if token in added:
            ids += [*(encode(text[done:start]) if start > done else []), token]
            done = end
    return ids + (encode(text[done:]) if text[done:] else [])


def _forms(request: Request, tokenizer: PreTrainedTokenizerBase, dates: Sequence[datetime]) -> list[str]:
    """The baseline's text for a request, on each date. Empty if its template refuses the request."""
    try:
        if is_templated(request, tokenizer):
            return list(dict.fromkeys(rendered(request, tokenizer, date) for date in dates))
        tokens_of(request, tokenizer)
    except InputError:
        return []
    return [text_of(request.conversation()[0])]


def _has_start(text: str, tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)


def _chat_mismatch(request: Request, other: IdSource, expected: list[list[int]]) -> list[_Mismatch]:
    try:
        found = other.chat_ids(request)
    except InputError as error:
        return [_Mismatch(request.where, expected[0], error)]
    return [] if found in expected else [_Mismatch(request.where, expected[0], found)]


def _frame(source: IdSource) -> str:
    """The ids that it puts around a plain text, as in `[1, …]`."""
    bare, whole = source.text_ids("a", False), source.text_ids("a", True)
    start = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), len(whole))
    return f"[{', '.join(map(str, [*whole[:start], '…', *whole[start + len(bare) :]]))}]"


def _difference(
    name: str, part: str, mismatches: list[_Mismatch], tokenizer: PreTrainedTokenizerBase
) -> Iterator[ArtifactDifference]:
    if not mismatches:
        return
    where, expected, found, _ = mismatches[0]

    def shown(ids: list[int], start: int) -> str:
        ids = ids[start : start + SHOWN]
        return f"{ids} {quoted(str(tokenizer.decode(ids, clean_up_tokenization_spaces=False)))}"

    if isinstance(found, InputError):
        cause = str(found.__cause__ or found).rstrip(".")
        values = f"it refuses ({cause}), where the baseline's gives {shown(expected, 0)}"
    else:
        start = next(i for i, (a, b) in enumerate(zip_longest(expected, found)) if a != b)
        values = (
            f"from token {start} it gives {shown(found, start)}, and the baseline's {shown(expected, start)}"
        )
    more = f" and {len(mismatches) - 1:,} more" if len(mismatches) > 1 else ""
    yield {"name": name, "summary": f"The candidate's {part} differs on {where}{more}: {values}."}
