"""Prompts -> token ids that the model can run."""

from __future__ import annotations

import re
import zlib
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from gates.common.errors import InputError
from gates.prompts.files import read_file
from gates.prompts.long_suite import long_prompt
from gates.prompts.source import Entry, Message
from gates.settings.prompts import PromptSettings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from gates.checkpoint.base import Model

# Some chat templates print today's date, which would give a prompt other tokens every day.
TEMPLATE_DATE = datetime(2024, 7, 26)
BYTES_PER_HASHED_TOKEN = 4
LONGEST_TOKEN = 128  # characters; in common vocabularies it is a run of spaces


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str
    """For people: the prompt without its chat template."""
    notes: tuple[str, ...] = ()
    """Sentences on what was guessed or left out in reading its file, to stand beside the verdict."""


def encode_prompts(settings: PromptSettings, model: Model, max_new_tokens: int) -> list[Prompt]:
    """The prompts in their input's order, each checked against the model's vocabulary and context."""
    notes: list[str] = []
    if settings.file is not None:
        entries, notes = read_file(settings.file, settings)
    elif settings.generated and not settings.texts:
        entries = _long_suite(settings, model, max_new_tokens)
    else:
        entries = _suite(settings)
    prompts = []
    for entry in entries:
        prompt = _encode(entry, model, settings.chat)
        _require_runnable(prompt.tokens, entry.where, model, max_new_tokens)
        prompts.append(replace(prompt, notes=tuple(notes)))
    return prompts


def _suite(settings: PromptSettings) -> list[Entry]:
    if not settings.texts:
        raise InputError("There are no prompts. Choose a suite with prompts=NAME, or set prompts.file=PATH.")
    entries = [Entry(f"prompts.texts[{index}]", text=text) for index, text in enumerate(settings.texts)]
    for entry in entries:
        if not (entry.text or "").strip():
            raise InputError(f"{entry.where} is empty. Give it some text, or remove it.")
    return entries[: settings.limit]


def _long_suite(settings: PromptSettings, model: Model, max_new_tokens: int) -> list[Entry]:
    context = model.context if settings.max_context is None else min(model.context, settings.max_context)
    # Asking for fewer new tokens than the suite's leaves the prompts as they are.
    answer = max(max_new_tokens, settings.max_new_tokens)

    def measure(text: str) -> int:
        return len(_encode(Entry("the long suite", text=text), model, settings.chat).tokens)

    texts = [long_prompt(i, context - answer, measure) for i in range(settings.generated)[: settings.limit]]
    if (needed := max(map(measure, texts)) + answer) > context:
        remedy = "Raise prompts.max_context" if needed <= model.context else "Choose another suite"
        raise InputError(
            f"The long suite needs a context of {needed:,} tokens or more, and has {context:,}. "
            f"{remedy}, or lower prompts.max_new_tokens."
        )
    return [Entry(f"prompt {index} of the long suite", text=text) for index, text in enumerate(texts)]


def _encode(entry: Entry, model: Model, chat: bool) -> Prompt:
    tokenizer = model.tokenizer()
    if entry.tokens is not None:
        _require_in_vocabulary(entry.tokens, entry.where, model)
        shown = " ".join(map(str, entry.tokens)) if tokenizer is None else tokenizer.decode(entry.tokens)
        return Prompt(entry.tokens, str(shown))

    messages = entry.messages or [{"role": "user", "content": str(entry.text)}]
    one_question = len(messages) == 1 and messages[0]["role"] == "user"
    lines = (f"{message['role']}: {message['content']}" for message in messages)
    text = messages[0]["content"] if one_question else "\n".join(lines)
    _require_encodable(text, entry.where, model)
    if tokenizer is None:
        if not model.random:
            raise InputError(
                f"{model.name} has no tokenizer, so it cannot take the text of {entry.where}. Put the "
                "tokenizer's files beside the weights, or set prompts.file to a .jsonl file of token ids."
            )
        return Prompt(_hashed_tokens(text, model.vocab_size), text)
    if chat and tokenizer.chat_template:
        return Prompt(_chat_tokens(messages, tokenizer, entry.where), text)
    if not one_question:
        cause = f"{model.name} has no chat template" if chat else "prompts.chat=false turns the template off"
        remedy = "Use a chat model" if chat else "Set prompts.chat=true"
        raise InputError(f"{entry.where} is a conversation, but {cause}. {remedy}, or give plain text.")
    return Prompt(_plain_tokens(text, tokenizer), text)


def _with_fixed_date(tokenizer: PreTrainedTokenizerBase) -> str:
    """The calls are replaced in the template's text, since transformers lets no function be passed in."""
    call = r"""\bstrftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: repr(TEMPLATE_DATE.strftime(found[2])), tokenizer.get_chat_template())


def _chat_tokens(messages: list[Message], tokenizer: PreTrainedTokenizerBase, where: str) -> list[int]:
    try:
        rendered = tokenizer.apply_chat_template(
            messages, chat_template=_with_fixed_date(tokenizer), add_generation_prompt=True, tokenize=False
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(
            f"The model's chat template refuses {where}: {error}. "
            "Change the conversation, or set prompts.chat=false and give plain text."
        ) from error
    # The template writes its own start token.
    return tokenizer.encode(str(rendered), add_special_tokens=False, verbose=False)


def _plain_tokens(text: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return tokenizer.encode(text, add_special_tokens=not has_start, verbose=False)


def _hashed_tokens(text: str, vocab_size: int) -> list[int]:
    """For random weights, to which no id means anything: only a prompt's length has to be realistic."""
    data = text.encode()
    starts = range(0, len(data), BYTES_PER_HASHED_TOKEN)
    return [zlib.crc32(data[start : start + BYTES_PER_HASHED_TOKEN]) % vocab_size for start in starts]


def _require_encodable(text: str, where: str, model: Model) -> None:
    if found := re.search(r"[\ud800-\udfff]", text):
        raise InputError(
            f"{where} holds {found[0]!a}, which is half of a character, as when text is cut inside an emoji. "
            "Remove it."
        )
    # Tokenizing megabytes would take long, only to end in the same refusal.
    if len(text) > model.context * LONGEST_TOKEN:
        raise InputError(
            f"{where} has {len(text):,} characters, far past the model's context of {model.context:,} "
            "tokens. Shorten the prompt."
        )


def _require_in_vocabulary(tokens: list[int], where: str, model: Model) -> None:
    for token in tokens:
        if not 0 <= token < model.vocab_size:
            raise InputError(
                f"{where} has the token id {token}, but {model.name} has ids 0 to {model.vocab_size - 1}. "
                "Use this model's own tokenizer."
            )


def _require_runnable(tokens: list[int], where: str, model: Model, max_new_tokens: int) -> None:
    if not tokens:
        raise InputError(f"{where} gives zero tokens. Give it some text, or remove it.")
    _require_in_vocabulary(tokens, where, model)
    room = model.context - len(tokens)
    if room < max_new_tokens:
        shorter = f", or set generation.max_new_tokens={room} or less" if room > 0 else ""
        raise InputError(
            f"{where} has {len(tokens):,} tokens, and with {max_new_tokens:,} new ones that is past the "
            f"model's context of {model.context:,}. Shorten the prompt{shorter}."
        )
