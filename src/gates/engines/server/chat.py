"""OpenAI's /v1/chat/completions: one reader for whole and streamed answers from every kind of server."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from typing import Annotated, Any

from pydantic import Field

from gates.engines.server.client import Body, Client

PATH = "/v1/chat/completions"
LEAST_LOGPROB = -9999.0
"""Stands for minus infinity, as in vLLM, since JSON has no infinity."""
UNPARSED = re.compile("Failed to parse input|The model produced output that does not match")
"""llama-server's errors for generated text that is not valid UTF-8, or that its parser cannot read."""
RUNNING_USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
"""Makes vLLM and SGLang count the tokens in each event of a stream."""
EXTRA_EVENTS = 3
"""The events of a stream that may hold no token: the role, the finish reason and the usage."""


@dataclass
class ToolCall:
    name: str = ""
    arguments: str = ""


@dataclass
class ChatReply:
    """What a client ends up with, and the tokens behind it."""

    error: str | None = None
    """The server's own message, if the request failed. The other fields are then empty."""
    content: str = ""
    reasoning: str = ""
    reasoning_field: str | None = None
    """`reasoning` or `reasoning_content`, whichever the server filled."""
    calls: list[ToolCall] = field(default_factory=list)
    finish: str | None = None
    count: int = 0
    """The number of generated tokens. For a stream that was closed early, a lower bound."""
    tokens: list[int] = field(default_factory=list)
    """The generated ids that the server gave. llama-server omits those that end inside a character."""
    raw_text: str | None = None
    """llama-server's text before it is parsed, which includes the omitted tokens."""
    rows: list[dict[int, float]] = field(default_factory=list)
    """If they were asked for, the top logprobs before each of `tokens`, with that token's own."""
    rescored: bool = False
    """`rows` come from a second pass that scored the tokens, since the answer had no raw logprobs."""
    prompt: list[int] = field(default_factory=list)
    """The prompt's ids, where they are known."""
    prompt_length: int = 0

    @property
    def has_all_tokens(self) -> bool:
        return 0 < self.count == len(self.tokens)

    @property
    def unparsed(self) -> bool:
        """The server took the request, and failed on the text that it generated."""
        return bool(UNPARSED.search(self.error or ""))


@dataclass
class Exchange:
    """One request of the chat check, with its answer."""

    probe: str
    number: int
    """Its number within the probe. For one of the run's own requests, the prompt's number."""
    body: Body
    """As it was sent."""
    reply: ChatReply
    attempt: int = 0
    """Above 0 for a request that was sent again, alone and past the prefix cache."""
    enough: int | None = None
    """For a stream that was only counted, the tokens after which it was to be closed."""

    @property
    def streamed(self) -> bool:
        return bool(self.body.get("stream"))


@dataclass
class _Function:
    name: str | None = None
    arguments: str | None = None


@dataclass
class _Call:
    index: int | None = None
    function: _Function | None = None


@dataclass
class _Message:
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


@dataclass
class _Token:
    token: str
    logprob: Annotated[float, Field(le=1)]
    id: int | None = None
    top_logprobs: list["_Token"] | None = None

    @property
    def token_id(self) -> int | None:
        """llama-server gives an id. vLLM writes it in place of the text."""
        name, _, digits = self.token.partition(":")
        if self.id is None and name == "token_id" and digits.isdecimal():
            return int(digits[:10])
        return self.id

    @property
    def row(self) -> dict[int, float]:
        """At a speculative step, llama-server may give no top k and a false logprob of 0. That is dropped."""
        listed = (self, *self.top_logprobs) if self.top_logprobs else ()
        pairs = ((each.token_id, each.logprob) for each in listed)
        return {token: max(logprob, LEAST_LOGPROB) for token, logprob in pairs if token is not None}


@dataclass
class _Logprobs:
    content: list[_Token] | None = None


@dataclass
class _Choice:
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    token_ids: list[int] | None = None


@dataclass
class _Usage:
    prompt_tokens: int = 0
    completion_tokens: int | None = None


@dataclass
class _SglangIds:
    input_ids: list[int] | None = None
    output_ids: list[list[int]] | None = None


@dataclass
class _Part:
    """A whole answer, or one event of a stream."""

    choices: list[_Choice] = field(default_factory=list)
    usage: _Usage | None = None
    prompt_token_ids: list[int] | None = None
    sglext: _SglangIds | None = None
    error: Any = None


def send_chat(client: Client, body: Body, enough: int | None = None) -> ChatReply:
    """A failure that the server explains is part of the reply. A stream is closed after `enough` tokens."""
    answer = client.send(PATH, body, None if enough is None else partial(_has_tokens, enough))
    if answer.status != HTTPStatus.OK:
        return ChatReply(f"HTTP {answer.status}: {client.error_in(answer.content)}")
    contents = [data for _, data in answer.events()] if body.get("stream") else [answer.content]
    parts = [client.read(PATH, _Part, content) for content in contents]
    for content, part in zip(contents, parts, strict=True):
        if part.error:
            return ChatReply(client.error_in(content))
    reply = _joined(parts, keep_rows=body.get("top_logprobs", 0) > 1)
    reply.finish = reply.finish and client.quote(reply.finish)
    if reply.finish in ("abort", "error") or not any(part.choices for part in parts):
        return ChatReply(f"no answer, and the finish reason is {reply.finish}")
    if enough is not None and not reply.count:
        reply.count = max(len(reply.tokens), len(parts) - EXTRA_EVENTS)
    return reply


def ask_chat(client: Client, path: str, body: Body) -> ChatReply:
    """A whole answer. Any failure raises, as it must not be taken for a wrong answer."""
    part = client.ask(path, _Part, body)
    reply = _joined([part], keep_rows=False)
    if part.error or reply.finish in ("abort", "error") or not any(each.message for each in part.choices):
        cause = json.dumps(part.error or f"the finish reason is {reply.finish}").encode()
        raise client.fault(f"gave no answer at {path} ({client.error_in(cause)})", "Read its log.")
    return reply


def _has_tokens(wanted: int, events: int, last: bytes) -> bool:
    """An event holds at least one token. A busy server puts many in one, and may then tell their number."""
    told = re.findall(rb'"completion_tokens": ?([0-9]{1,9})', last)
    return max([events, *map(int, told)]) >= wanted + EXTRA_EVENTS


def _joined(parts: Sequence[_Part], keep_rows: bool) -> ChatReply:
    """Adds up the parts as OpenAI's client does."""
    reply, entries = ChatReply(), []
    calls: defaultdict[int, ToolCall] = defaultdict(ToolCall)
    for part in parts:
        for choice in part.choices[:1]:
            _add_message(reply, calls, choice.message or choice.delta or _Message(), choice.message is None)
            reply.finish = choice.finish_reason or reply.finish
            reply.tokens += choice.token_ids or []
            entries += (choice.logprobs or _Logprobs()).content or []
        sglang = part.sglext or _SglangIds()
        reply.tokens = sglang.output_ids[0] if sglang.output_ids else reply.tokens
        reply.prompt = part.prompt_token_ids or sglang.input_ids or reply.prompt
        if part.usage:
            reply.count, reply.prompt_length = part.usage.completion_tokens or 0, part.usage.prompt_tokens
    reply.calls = list(calls.values())
    ids = [token for each in entries if (token := each.token_id) is not None]
    reply.tokens = reply.tokens or ids
    if keep_rows and ids == reply.tokens:
        reply.rows = [each.row for each in entries if each.token_id is not None]
    if entries and entries[0].id is not None:
        reply.raw_text = "".join(each.token for each in entries)
    return reply


def _add_message(reply: ChatReply, calls: defaultdict[int, ToolCall], message: _Message, delta: bool) -> None:
    reply.content += message.content or ""
    if reasoning := message.reasoning or message.reasoning_content:
        reply.reasoning += reasoning
        reply.reasoning_field = "reasoning_content" if message.reasoning_content else "reasoning"
    for position, given in enumerate(message.tool_calls or ()):
        call = calls[given.index if delta and given.index is not None else position]
        if function := given.function:
            call.name += function.name or ""
            call.arguments += function.arguments or ""
