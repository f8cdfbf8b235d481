"""Turns a request to /v1/messages, Anthropic's endpoint, into the chat request that vLLM makes of it."""

from collections.abc import Iterator
from typing import Any

from gates.prompts.values import data_of

_OWN_BLOCKS = ("tool_use", "tool_result", "redacted_thinking")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_BILLING_HEADER = "x-anthropic-billing-header"


def is_messages_request(messages: list[Any], fields: dict[str, Any]) -> bool:
    """Whether the request has something that only this endpoint takes. `fields` are its other keys."""
    blocks = [block for message in messages for block in _mappings(_get(message, "content"))]
    return bool(
        any(block.get("type") in _OWN_BLOCKS or "signature" in block for block in blocks)
        or any("input_schema" in tool for tool in _mappings(data_of(fields.get("tools"))))
        or fields.keys() & {"stop_sequences", "output_config"}
        or ("max_tokens" in fields and fields.keys() & {"system", "thinking"})
    )


def as_chat_request(messages: list[Any], fields: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The messages and the other keys in OpenAI's form. What is malformed stays, to be refused later."""
    chat: dict[str, Any] = {"stop": fields.get("stop_sequences")}
    if blocks := _mappings(fields.get("system")):
        texts = (str(block.get("text", "")) for block in blocks)
        chat["system"] = "".join(text for text in texts if not text.startswith(_BILLING_HEADER))
    if isinstance(tools := data_of(fields.get("tools")), list):
        chat["tools"] = list(map(_tool, tools))
    if isinstance(choice := data_of(fields.get("tool_choice")), dict):
        named = {"type": "function", "function": {"name": choice.get("name")}}
        chat["tool_choice"] = _CHOICES.get(str(choice.get("type")), named)
        chat["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
    output = data_of(fields.get("output_config"))
    if schema := _get(_get(output, "format"), "schema"):
        described = {"name": "json_schema", "schema": schema}
        chat["response_format"] = {"type": "json_schema", "json_schema": described}
    thinks = _get(data_of(fields.get("thinking")), "type") != "disabled"
    chat["reasoning_effort"] = _get(output, "effort") if thinks else "none"
    given = {key: value for key, value in chat.items() if value is not None}
    return [each for message in messages for each in _chat_messages(message)], fields | given


def _tool(tool: Any) -> Any:
    if _get(tool, "input_schema") is None:
        return tool
    names = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
    return {"type": "function", "function": {new: tool[old] for old, new in names.items() if old in tool}}


def _chat_messages(message: Any) -> Iterator[Any]:
    """Each tool result becomes a message of its own, before the rest of the turn that holds it."""
    if not isinstance(blocks := _get(message, "content"), list):
        yield message
        return
    parts, calls, thoughts = [], [], []
    for block in blocks:
        kind = _get(block, "type")
        if kind == "tool_result":
            yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": block.get("content")}
        elif kind == "tool_use":
            function = {"name": block.get("name"), "arguments": block.get("input")}
            calls.append({"id": block.get("id"), "type": "function", "function": function})
        elif kind == "thinking":
            thoughts.append(str(block.get("thinking", "")))
        elif kind != "redacted_thinking" and _get(block, "text") != "":
            parts.append(block)
    if parts or message.get("role") == "assistant":
        only_text = _get(parts[0], "text") if len(parts) == 1 else None
        content = only_text or parts or None
        yield message | {"content": content, "tool_calls": calls, "reasoning": "".join(thoughts) or None}


def _get(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _mappings(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
