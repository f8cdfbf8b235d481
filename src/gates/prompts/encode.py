"""Prompts -> token ids that the model can run."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gates.common.errors import InputError
from gates.prompts.files import read_file
from gates.prompts.long_suite import long_prompt
from gates.prompts.request import Request, text_of
from gates.prompts.source import only_text_note
from gates.prompts.template import require_whole_characters, tokens_of, unread_options, unread_tool_use
from gates.settings.prompts import PromptSettings

if TYPE_CHECKING:
    from gates.checkpoint.base import Model

BYTES_PER_HASHED_TOKEN = 4
LONGEST_TOKEN = 128  # characters; in common vocabularies it is a run of spaces


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str
    """For people: the prompt without its chat template."""
    entry: Request
    """What the tokens were made from."""
    notes: tuple[str, ...] = ()
    """Sentences on what was guessed or left out in any of the prompts, to stand beside the verdict."""
    warnings: tuple[str, ...] = ()
    """Likewise, on prompts that are kept as release 0.1 had them."""


def encode_prompts(
    settings: PromptSettings, model: Model, max_new_tokens: int, as_0_1: bool = False
) -> list[Prompt]:
    """The prompts in their input's order, each checked against the model's vocabulary and context.

    `as_0_1` gives the ids that release 0.1 gave, on which its files of baseline tokens rest.
    """
    notes: list[str] = []
    if settings.file is not None:
        entries, notes = read_file(settings.file, settings)
    elif settings.generated and not settings.texts:
        entries = _long_suite(settings, model, max_new_tokens)
    else:
        entries = _suite(settings)

    def encode(entry: Request) -> Prompt:
        prompt = _encode(_with_settings(entry, settings), model)
        _require_runnable(prompt.tokens, entry.where, model, max_new_tokens)
        return prompt

    prompts, outdated, errors = [], [], []
    for entry in entries:
        try:
            prompt = encode(entry)
        except InputError as error:
            if entry.in_0_1 is None:
                raise
            prompt = encode(entry.in_0_1)
            errors.append(error)
        if as_0_1 and entry.in_0_1 and (earlier := encode(entry.in_0_1)).tokens != prompt.tokens:
            prompt = earlier
            outdated.append(entry.where)
        prompts.append(prompt)
    notes += [only_text_note(errors)] if errors else []
    notes += _unread([prompt.entry for prompt in prompts], settings, model)
    warnings = (_outdated_warning(outdated),) if outdated else ()
    return [replace(prompt, notes=tuple(notes), warnings=warnings) for prompt in prompts]


def _suite(settings: PromptSettings) -> list[Request]:
    if not settings.texts:
        raise InputError("There are no prompts. Choose a suite with prompts=NAME, or set prompts.file=PATH.")
    entries = [Request(f"prompts.texts[{index}]", text=text) for index, text in enumerate(settings.texts)]
    for entry in entries:
        if not (entry.text or "").strip():
            raise InputError(f"{entry.where} is empty. Give it some text, or remove it.")
    return entries[: settings.limit]


def _long_suite(settings: PromptSettings, model: Model, max_new_tokens: int) -> list[Request]:
    context = model.context if settings.max_context is None else min(model.context, settings.max_context)
    # Asking for fewer new tokens than the suite's leaves the prompts as they are.
    answer = max(max_new_tokens, settings.max_new_tokens)

    def measure(text: str) -> int:
        return len(_encode(_with_settings(Request("the long suite", text=text), settings), model).tokens)

    texts = [long_prompt(i, context - answer, measure) for i in range(settings.generated)[: settings.limit]]
    if (needed := max(map(measure, texts)) + answer) > context:
        remedy = "Raise prompts.max_context" if needed <= model.context else "Choose another suite"
        raise InputError(
            f"The long suite needs a context of {needed:,} tokens or more, and has {context:,}. "
            f"{remedy}, or lower prompts.max_new_tokens."
        )
    return [Request(f"prompt {index} of the long suite", text=text) for index, text in enumerate(texts)]


def _with_settings(entry: Request, settings: PromptSettings) -> Request:
    """A record's options win, as a request's do over a server's defaults."""
    options = settings.template_options | entry.options
    return replace(entry, chat=entry.chat and settings.chat, options=options)


def _encode(entry: Request, model: Model) -> Prompt:
    tokenizer = model.tokenizer()
    if entry.tokens is not None:
        _require_in_vocabulary(entry.tokens, entry.where, model)
        shown = " ".join(map(str, entry.tokens)) if tokenizer is None else tokenizer.decode(entry.tokens)
        return Prompt(entry.tokens, str(shown), entry)
    text = _transcript(entry)
    _require_encodable(text, entry.where, model)
    if tokenizer is not None:
        return Prompt(tokens_of(entry, tokenizer), text, entry)
    if not model.random:
        raise InputError(
            f"{model.name} has no tokenizer, so it cannot take the text of {entry.where}. Put the "
            "tokenizer's files beside the weights, or set prompts.file to a .jsonl file of token ids."
        )
    return Prompt(_hashed_tokens(text, model.vocab_size), text, entry)


def _transcript(entry: Request) -> str:
    messages = entry.conversation()
    if len(messages) == 1 and messages[0]["role"] == "user":
        return text_of(messages[0])
    lines = []
    for message in messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        said = [text_of(message), *(f"{call['name']}({call['arguments']})" for call in calls)]
        lines.append(f"{message['role']}: {' '.join(filter(None, said))}")
    return "\n".join(lines)


def _unread(entries: list[Request], settings: PromptSettings, model: Model) -> Iterator[str]:
    """A note on what never reached the tokens. An option that the user set to no effect is an error."""
    tokenizer = model.tokenizer()
    options = [unread_options(entry, tokenizer) for entry in entries]
    for name in settings.template_options:
        if all(name in unread for unread in options):
            raise InputError(
                f"prompts.template_options.{name} has no effect: these prompts go through no chat template "
                f"of {model.name} that reads it. Correct its name, or remove it."
            )
    parts = [part for entry in entries for part in unread_tool_use(entry, tokenizer)]
    parts += [f"option {name}" for unread in options for name in unread]
    if parts:
        yield (
            f"Some prompts' tokens lack their {', '.join(dict.fromkeys(parts))}: they go through no chat "
            f"template of {model.name} that reads these."
        )


def _outdated_warning(places: list[str]) -> str:
    return (
        f"The baseline's tokens come from release 0.1, so {len(places):,} of the prompts keep the ids that "
        f"it gave them (the first is {places[0]}). Today they would have others, as tools, template options "
        "and the rest of a record are read too. Write the file again with gate.save_baseline_tokens."
    )


def _hashed_tokens(text: str, vocab_size: int) -> list[int]:
    """For random weights, to which no id means anything: only a prompt's length has to be realistic."""
    data = text.encode()
    starts = range(0, len(data), BYTES_PER_HASHED_TOKEN)
    return [zlib.crc32(data[start : start + BYTES_PER_HASHED_TOKEN]) % vocab_size for start in starts]


def _require_encodable(text: str, where: str, model: Model) -> None:
    require_whole_characters(text, where)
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
