"""Prompts -> token ids that the model can run."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from gates.common.errors import InputError
from gates.prompts.files import read_file
from gates.prompts.long_suite import deep_prompts, long_prompt
from gates.prompts.request import Request, text_of
from gates.prompts.source import Source
from gates.prompts.template import (
    require_whole_characters,
    tokens_of,
    too_long,
    unread_options,
    unread_tool_use,
)
from gates.settings.prompts import PromptSettings

if TYPE_CHECKING:
    from gates.checkpoint.base import Model

BYTES_PER_HASHED_TOKEN = 4


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str
    """For people: the prompt without its chat template."""
    request: Request
    """What the tokens were made from."""
    notes: tuple[str, ...] = ()
    """Sentences on what was guessed or left out in any of the prompts, to stand beside the verdict."""
    unread: tuple[str, ...] = ()
    """Sentences on the requests in the file, or parts of them, that no prompt covers."""
    long: bool = False
    """It is one of the long prompts that end the deep suite."""


def encode_prompts(settings: PromptSettings, model: Model, max_new_tokens: int) -> list[Prompt]:
    """The prompts in their input's order, each checked against the model's vocabulary and context."""
    source = Source(str(settings.file), settings, model.context)
    if settings.file is not None:
        requests = read_file(source)
    elif settings.generated and not (settings.texts or settings.short.texts):
        requests = _long_suite(settings, model, max_new_tokens)
    else:
        requests = _suite(settings)
    usual = len(requests)
    if settings.has_long:
        answer, measure = settings.answer_room(max_new_tokens), partial(_length, settings, model)
        texts = deep_prompts(settings.depth or 0, answer, measure)
        requests += [Request(f"prompt {index}", text=text) for index, text in enumerate(texts, usual)]
    prompts = []
    for request in requests[: settings.limit]:
        prompts.append(_encode(_with_settings(request, settings), model, model.context))
        _require_runnable(prompts[-1].tokens, request.where, model, max_new_tokens)
    notes = (*source.notes, *_ignored_by_template([prompt.request for prompt in prompts], settings, model))
    unread = tuple(source.unread)
    return [
        replace(each, notes=notes, unread=unread, long=index >= usual) for index, each in enumerate(prompts)
    ]


def unencoded_prompts(settings: PromptSettings) -> list[Prompt]:
    """The prompts of a file without their tokens, for sides that take only text."""
    source = Source(str(settings.file), settings)
    requests = [_with_settings(request, settings) for request in read_file(source)]
    for request in requests:
        require_whole_characters(_transcript(request), request.where)
    notes, unread = tuple(source.notes), tuple(source.unread)
    return [Prompt([], _transcript(request), request, notes, unread) for request in requests]


def _suite(settings: PromptSettings) -> list[Request]:
    if not (texts := settings.texts or settings.short.texts):
        raise InputError("There are no prompts. Choose a suite with prompts=NAME, or set prompts.file=PATH.")
    requests = [Request(f"prompts.texts[{index}]", text=text) for index, text in enumerate(texts)]
    for request in requests:
        if not (request.text or "").strip():
            raise InputError(f"{request.where} is empty. Give it some text, or remove it.")
    return requests[: settings.limit]


def _long_suite(settings: PromptSettings, model: Model, max_new_tokens: int) -> list[Request]:
    context = model.context if settings.max_context is None else min(model.context, settings.max_context)
    answer, measure = settings.answer_room(max_new_tokens), partial(_length, settings, model)
    texts = [long_prompt(i, context - answer, measure) for i in range(settings.generated)[: settings.limit]]
    if (needed := max(map(measure, texts)) + answer) > context:
        remedy = "Raise prompts.max_context" if needed <= model.context else "Choose another suite"
        raise InputError(
            f"The long suite needs a context of {needed:,} tokens or more, and has {context:,}. "
            f"{remedy}, or lower prompts.max_new_tokens."
        )
    return [Request(f"prompt {index} of the long suite", text=text) for index, text in enumerate(texts)]


def _length(settings: PromptSettings, model: Model, text: str) -> int:
    return len(_encode(_with_settings(Request("a long prompt", text=text), settings), model).tokens)


def _with_settings(request: Request, settings: PromptSettings) -> Request:
    """A record's options win, as a request's do over a server's defaults."""
    options = settings.template_options | request.options
    return replace(request, chat=request.chat and settings.chat, options=options)


def _encode(request: Request, model: Model, context: int | None = None) -> Prompt:
    """With `context`, a text that is far too long is refused before all of it is tokenized."""
    tokenizer = model.tokenizer()
    if request.tokens is not None:
        _require_in_vocabulary(request.tokens, request.where, model)
        shown = " ".join(map(str, request.tokens)) if tokenizer is None else tokenizer.decode(request.tokens)
        return Prompt(request.tokens, str(shown), request)
    text = _transcript(request)
    require_whole_characters(text, request.where)
    if tokenizer is not None:
        return Prompt(tokens_of(request, tokenizer, context), text, request)
    if not model.random:
        raise InputError(
            f"{model.name} has no tokenizer, so it cannot take the text of {request.where}. Put the "
            "tokenizer's files beside the weights, or set prompts.file to a .jsonl file of token ids."
        )
    if context and len(text) > BYTES_PER_HASHED_TOKEN * context:
        raise too_long(text, request.where, context)
    return Prompt(_hashed_tokens(text, model.vocab_size), text, request)


def _transcript(request: Request) -> str:
    messages = request.conversation()
    if len(messages) == 1 and messages[0]["role"] == "user":
        return text_of(messages[0])
    lines = []
    for message in messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        said = [text_of(message), *(f"{call['name']}({call['arguments']})" for call in calls)]
        lines.append(f"{message['role']}: {' '.join(filter(None, said))}")
    return "\n".join(lines)


def _ignored_by_template(requests: list[Request], settings: PromptSettings, model: Model) -> Iterator[str]:
    """A note on the tools and options that the template ignores. An ignored setting is an error."""
    tokenizer = model.tokenizer()
    options = [unread_options(request, tokenizer) for request in requests]
    for name in settings.template_options:
        if all(name in unread for unread in options):
            raise InputError(
                f"prompts.template_options.{name} has no effect: these prompts go through no chat template "
                f"of {model.name} that reads it. Correct its name, or remove it."
            )
    parts = [part for request in requests for part in unread_tool_use(request, tokenizer)]
    parts += [f"option {name}" for unread in options for name in unread]
    if parts:
        yield (
            f"Some prompts' tokens lack their {', '.join(dict.fromkeys(parts))}: they go through no chat "
            f"template of {model.name} that reads these."
        )


def _hashed_tokens(text: str, vocab_size: int) -> list[int]:
    """Ids for a model with random weights and no tokenizer, where only a prompt's length matters."""
    data = text.encode()
    starts = range(0, len(data), BYTES_PER_HASHED_TOKEN)
    return [zlib.crc32(data[start : start + BYTES_PER_HASHED_TOKEN]) % vocab_size for start in starts]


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
