"""A prompt as it was written, before any tokenizer has seen it."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
"""In OpenAI's form, except that a call's arguments are parsed. A content is text or a list of text parts."""

REQUEST_OPTIONS = ("add_generation_prompt", "continue_final_message", "documents")
"""The template's arguments that a request gives beside `chat_template_kwargs`."""
PARAMETERS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("temperature", "top_p", "min_p"), (int, float)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "repetition_penalty"), (int, float)),
    **dict.fromkeys(("top_k", "seed", "max_tokens"), (int,)),
    "stop": (list,),
    "tool_choice": (str, dict),
    "parallel_tool_calls": (bool,),
    "response_format": (dict,),
}
"""The fields of a chat request that shape the answer and not the prompt, with their types."""


@dataclass(frozen=True)
class Request:
    """Holds one of `text`, `messages` and `tokens`."""

    where: str = field(compare=False)
    """For messages, such as `prompts.csv, line 3`."""
    text: str | None = None
    messages: list[Message] | None = None
    tokens: list[int] | None = None
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """The chat template's other arguments."""
    chat: bool = True
    """Whether it goes through the chat template, where there is one."""
    parameters: dict[str, Any] = field(default_factory=dict)
    """Those of `PARAMETERS` that the record has. `chat_request` leaves them out."""
    expected: Any = None
    """The right answer, as a JSON value, where the record has one."""

    def conversation(self) -> list[Message]:
        """Text is one message of the user's."""
        return self.messages or [{"role": "user", "content": str(self.text)}]

    def template_arguments(self) -> dict[str, Any]:
        return {"add_generation_prompt": not self.options.get("continue_final_message")} | self.options

    def chat_request(self) -> dict[str, Any] | None:
        """The fields of a request to an OpenAI-style server. None for what no template is applied to."""
        if self.tokens is not None or not self.chat:
            return None
        options = self.template_arguments()
        request = {"messages": [_as_sent(message) for message in self.conversation()]}
        request |= {name: options.pop(name) for name in REQUEST_OPTIONS if name in options}
        rest: dict[str, Any] = {"tools": self.tools, "chat_template_kwargs": options}
        return request | {name: value for name, value in rest.items() if value}


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _as_sent(message: Message) -> Message:
    def sent(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(sent, calls))} if calls else message
