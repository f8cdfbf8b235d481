"""A side's answer to one prompt, as its user would get it, from a chat reply or from generated tokens."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from gates.chat.parsing import CLOSING, OPENING, calls_in
from gates.engines.protocols import Generated
from gates.engines.server.chat import ChatReply, ToolCall
from gates.prompts import Prompt
from gates.sides.job import Job

_CHANNEL = re.compile(r"<\|channel\|>(\w+)<\|message\|>")
"""Starts a part of an answer in OpenAI's Harmony format, where only the part `final` is for the user."""
_PROMPT_TAIL = 5
"""The last tokens of a prompt, in which a chat template may open the reasoning."""


class Answer(NamedTuple):
    text: str
    """Without the reasoning. Empty if the reasoning never ended."""
    calls: Sequence[ToolCall] = ()
    tokens: int | None = None
    """All that were generated, the reasoning included. None where an endpoint does not tell."""
    cut: bool = False
    """It hit the length limit."""

    @property
    def shown(self) -> str:
        return self.text or " ".join(f"{call.name}({call.arguments})" for call in self.calls)


def replied(reply: ChatReply) -> Answer:
    """A call that the server left in the content is no call, since a client would not run it."""
    return Answer(_after_reasoning(reply.content), reply.calls, reply.count or None, reply.finish == "length")


def decoded(generated: Generated, prompt: Prompt, job: Job) -> Answer:
    tokens = list(takewhile(lambda token: token not in job.model.end_tokens, generated.tokens))
    ended = len(tokens) < len(generated.tokens)
    tail = CLOSING.split(job.text(prompt.tokens[-_PROMPT_TAIL:]))[-1]
    opened = found[0] if (found := OPENING.search(tail)) else ""
    text = _after_reasoning(opened + job.text(tokens))
    return Answer(text, list(calls_in(text)), len(tokens) + ended, generated.finite and not ended)


def _after_reasoning(text: str) -> str:
    *channels, text = _CHANNEL.split(CLOSING.split(text)[-1])
    unfinished = OPENING.match(text.lstrip()) or channels[-1:] == ["analysis"]
    return "" if unfinished else text.strip()
