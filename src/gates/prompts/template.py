"""Turns a request into one tokenizer's ids, calling the chat template as vLLM calls it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING

from jinja2 import Environment, TemplateError

from gates.common.errors import InputError
from gates.prompts.request import Message, Request, text_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some chat templates print today's date, which would give a prompt other tokens every day.
TEMPLATE_DATE = datetime(2024, 7, 26)

_CHARACTERS_A_TOKEN = 8
"""A generous guess, which sets only how much of a long text is tokenized first."""
_FAR = 1.5

_LOOP_OVER_PARTS = re.compile(r"""\bfor\s+\w+\s+in\s+(content\b|\w+\.content\b|\w+\[["']content["']\])""")


def tokens_of(request: Request, tokenizer: PreTrainedTokenizerBase, context: int | None = None) -> list[int]:
    """Raises `InputError` if the template refuses the request, or a conversation finds no template.

    A text that is far longer than `context` tokens is refused too, from its start alone.
    """
    if request.tokens is not None:
        return request.tokens
    if is_templated(request, tokenizer):
        text, add_start = rendered(request, tokenizer), False  # The template writes its own.
    else:
        text = _only_question(request)
        add_start = not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    require_whole_characters(text, request.where)
    size = _CHARACTERS_A_TOKEN * (context or len(text))
    while context and size < len(text):
        if len(tokenizer.encode(text[:size], verbose=False)) > _FAR * context:
            raise too_long(text, request.where, context)
        size *= 2
    return tokenizer.encode(text, add_special_tokens=add_start, verbose=False)


def too_long(text: str, where: str, context: int) -> InputError:
    return InputError(
        f"{where} has {len(text):,} characters, far past the model's context of {context:,} tokens. "
        "Shorten the prompt."
    )


def is_templated(request: Request, tokenizer: PreTrainedTokenizerBase | None) -> bool:
    return request.tokens is None and request.chat and tokenizer is not None and bool(tokenizer.chat_template)


def require_whole_characters(text: str, where: str) -> None:
    if found := re.search(r"[\ud800-\udfff]", text):
        raise InputError(
            f"{where} holds {found[0]!a}, which is half of a character, as when text is cut inside an emoji. "
            "Remove it."
        )


def unread_options(request: Request, tokenizer: PreTrainedTokenizerBase | None) -> list[str]:
    if tokenizer is None or not is_templated(request, tokenizer):
        return list(request.options)
    known = _option_names(_template(request, tokenizer))
    return [name for name in request.options if name not in known]


def unread_tool_use(request: Request, tokenizer: PreTrainedTokenizerBase | None) -> Iterator[str]:
    """The parts of a request without which it would have the same tokens."""
    if tokenizer is None or not is_templated(request, tokenizer):
        yield from ["tools"] if request.tools else []
        return
    messages = request.conversation()
    no_calls = [{key: value for key, value in each.items() if key != "tool_calls"} for each in messages]
    no_results = [each for each in messages if each["role"] != "tool"]
    for part, has_it, without in (
        ("tools", request.tools, replace(request, tools=None)),
        ("tool calls", no_calls != messages, replace(request, messages=no_calls)),
        ("tools' results", no_results != messages, replace(request, messages=no_results)),
    ):
        with suppress(InputError):  # A template that cannot do without a part reads it.
            if has_it and rendered(without, tokenizer) == rendered(request, tokenizer):
                yield part


def _only_question(request: Request) -> str:
    first, *others = request.conversation()
    if others or first["role"] != "user":
        cause = (
            "the model has no chat template" if request.chat else "prompts.chat=false turns the template off"
        )
        remedy = "Use a chat model" if request.chat else "Set prompts.chat=true"
        raise InputError(f"{request.where} is a conversation, but {cause}. {remedy}, or give plain text.")
    return text_of(first)


def rendered(request: Request, tokenizer: PreTrainedTokenizerBase, date: datetime = TEMPLATE_DATE) -> str:
    """The chat template's text, for a request that `is_templated`."""
    try:
        template = _template(request, tokenizer, date)
        known = _option_names(template)
        arguments = {name: value for name, value in request.template_arguments().items() if name in known}
        messages = _for_template(request.conversation(), template)
        return str(
            tokenizer.apply_chat_template(
                messages,
                tools=[*request.tools] if request.tools else None,
                chat_template=template,
                tokenize=False,
                **arguments,
            )
        )
    except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
        raise InputError(
            f"The model's chat template refuses {request.where}: {str(error)!r}. "
            "Change the conversation, or set prompts.chat=false and give plain text."
        ) from error


def _template(request: Request, tokenizer: PreTrainedTokenizerBase, date: datetime = TEMPLATE_DATE) -> str:
    """The date is fixed in the template's text, since transformers lets no function be passed in."""
    call = r"""\bstrftime_now\(\s*(["'])(.*?)\1\s*\)"""
    template = tokenizer.get_chat_template(tools=request.tools)
    return re.sub(call, lambda found: repr(date.strftime(found[2])), template)


@lru_cache(maxsize=8)
def _option_names(template: str) -> frozenset[str]:
    """The names in the template's code, and the two that transformers itself acts on."""
    names = (text for _, kind, text in Environment().lex(template) if kind == "name")
    return frozenset(["add_generation_prompt", "continue_final_message", *names])


def _for_template(messages: list[Message], template: str) -> list[Message]:
    takes_parts = _LOOP_OVER_PARTS.search(template)
    messages = [
        each if takes_parts and each["role"] != "tool" else each | {"content": text_of(each)}
        for each in messages
    ]
    if all(each["role"] != "developer" for each in messages) or re.search("[\"']developer[\"']", template):
        return messages
    orders = [each for each in messages if each["role"] in ("system", "developer")]
    system = {"role": "system", "content": "\n\n".join(filter(None, map(text_of, orders)))}
    return [system, *(each for each in messages if each not in orders)]
