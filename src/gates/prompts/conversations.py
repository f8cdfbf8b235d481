"""Turns chat messages, tools and tool calls, as logs and datasets hold them, into OpenAI's form."""

from typing import Any

from gates.common.errors import InputError
from gates.prompts.request import Message, text_of
from gates.prompts.source import EmptyConversation, Source, Unreadable, excerpt
from gates.prompts.values import data_of, is_blank

SPEAKERS = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
}
CALLERS = ("function_call", "tool_call")
"""ShareGPT's roles for a turn whose text is a call."""
ROLES = {
    **SPEAKERS,
    **dict.fromkeys(CALLERS, "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}
ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "text")
CALL_KEYS = ("tool_calls", "function_call")


def role_of(message: object) -> str | None:
    """The role of a message by one of `SPEAKERS` that has a content. None for any other value."""
    if not isinstance(message, dict) or _field(message, CONTENT_KEYS) is None:
        return None
    return SPEAKERS.get(_role(message))


def read_conversation(
    turns: list[dict[str, Any]], where: str, source: Source, open_end: bool
) -> list[Message]:
    """The messages without the closing answer, which the model is to write. `open_end` keeps that answer."""
    end = len(turns)
    while end and not open_end and ROLES.get(_role(turns[end - 1])) == "assistant":
        end -= 1
    numbered = enumerate(turns[:end], 1)
    messages = [_message(turn, f"{where}, message {number}", source) for number, turn in numbered]
    if not any(message["role"] == "user" and text_of(message).strip() for message in messages):
        raise EmptyConversation(f"{where} is a conversation in which the user says nothing. Add a turn.")
    if end < len(turns):
        source.note("each conversation's closing answer is left out, so that the model writes it.")
    return messages


def read_content(content: object, where: str, source: Source) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return str(content)
    parts = content if isinstance(content, list) else [content]
    source.require_short(len(parts), where)
    texts = [
        _field(part, ("text", "refusal", "thinking")) if isinstance(part, dict) else part for part in parts
    ]
    if not all(isinstance(text, str) for text in texts):
        raise Unreadable(f"{where} holds something other than text. Remove it, or put it in quotes.")
    return [{"type": "text", "text": str(text)} for text in texts]


def _message(turn: dict[str, Any], where: str, source: Source) -> Message:
    role, content, calls = ROLES.get(_role(turn)), _field(turn, CONTENT_KEYS), _field(turn, CALL_KEYS)
    if not _role(turn):
        raise InputError(
            f"{where} has no role. Give each message `role` and `content`, or `from` and `value`."
        )
    if role is None:
        raise InputError(
            f"{where} has the role {excerpt(_role(turn))}. Give only system, developer, user, assistant and "
            "tool messages, or give the whole conversation as one rendered text and set prompts.chat=false."
        )
    if _role(turn) in CALLERS and not calls:
        content, calls = None, content
    if content is None and not calls and ("content" not in turn or role not in ("assistant", "tool")):
        raise InputError(f"{where} has no content. Give it some text, or remove it.")
    message: Message = {
        "role": role,
        "content": "" if content is None else read_content(content, where, source),
    }
    if calls:
        message["tool_calls"] = _calls(calls, where, source)
    if role == "assistant" and isinstance(thought := _field(turn, ("reasoning", "reasoning_content")), str):
        message |= {"reasoning": str(thought), "reasoning_content": str(thought)}  # Templates read either.
    if _field(turn, ("tools",)):
        source.leave_out("some prompts run without the tools that a message declares.")
    labels = {key: _field(turn, (key,)) for key in ("tool_call_id", "name")}
    return message | {key: str(label) for key, label in labels.items() if isinstance(label, str)}


def _role(message: dict[str, Any]) -> str:
    role = _field(message, ROLE_KEYS)
    return role.strip().casefold() if isinstance(role, str) else ""


def _field(message: dict[str, Any], keys: tuple[str, ...]) -> Any:
    present = {key.strip().casefold(): value for key, value in message.items() if value is not None}
    return next((present[key] for key in keys if key in present), None)


def read_tools(value: Any, where: str) -> list[dict[str, Any]] | None:
    tools = data_of(value)
    if is_blank(tools):
        return None
    if not isinstance(tools, list):
        raise Unreadable(
            f"{where} has {excerpt(str(value))} as its tools. Give a list of functions, in JSON."
        )
    return [_function(tool, "tool", where) for tool in tools]


def _calls(value: Any, where: str, source: Source) -> list[dict[str, Any]]:
    """One call or a list of them. Templates want the arguments parsed, which requests give as text."""
    given = data_of(value)
    calls = []
    for each in given if isinstance(given, list) else [given]:
        call = _function(each, "tool call", where)
        written = call["function"].get("arguments")
        arguments = data_of(written)
        if is_blank(arguments):
            arguments = {}
        elif not isinstance(arguments, dict | list):
            source.note("tool calls whose arguments are no JSON object go to the template as text.")
            arguments = str(written)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return calls


def _function(value: Any, what: str, where: str) -> dict[str, Any]:
    """Older requests and ShareGPT give the function without the wrapper that says it is one."""
    if isinstance(value, dict):
        wrapped = value if "function" in value else {"type": "function", "function": value}
        if isinstance(wrapped["function"], dict) and isinstance(wrapped["function"].get("name"), str):
            return wrapped
    raise Unreadable(
        f"{where} has the {what} {excerpt(str(value))}, which is no function with a name. Give it "
        "in the form that OpenAI's chat endpoint takes."
    )
