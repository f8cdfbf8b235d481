"""Chat messages, in OpenAI's or ShareGPT's form -> what a chat template takes."""

from typing import Any

from gates.common.errors import InputError
from gates.prompts.entry import Message
from gates.prompts.source import Source, excerpt

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
}
ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "text")


def role_of(message: object) -> str | None:
    """None for what is no message, or has a role that is not known."""
    if not isinstance(message, dict) or _field(message, CONTENT_KEYS) is None:
        return None
    role = _field(message, ROLE_KEYS)
    return ROLES.get(role.strip().casefold()) if isinstance(role, str) else None


def read_conversation(turns: list[dict[str, Any]], where: str, source: Source) -> list[Message]:
    """Everything up to the user's last turn: what follows is the answer, which the model is to write."""
    roles = [role_of(turn) for turn in turns]
    end = len(turns)
    while end and roles[end - 1] == "assistant":
        end -= 1
    messages = []
    for number, (turn, role) in enumerate(zip(turns[:end], roles, strict=False), 1):
        if role is None or _field(turn, ("tool_calls", "function_call")):
            raise _not_a_message(turn, f"{where}, message {number}")
        messages.append({"role": role, "content": _content(turn, f"{where}, message {number}")})
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise InputError(
            f"{where} is a conversation in which the user says nothing. Add a turn, or remove it."
        )
    if end < len(turns):
        source.note("each conversation's closing answer is left out, so that the model writes it.")
    return messages


def _field(message: dict[str, Any], keys: tuple[str, ...]) -> Any:
    present = {key.strip().casefold(): value for key, value in message.items() if value is not None}
    return next((present[key] for key in keys if key in present), None)


def _not_a_message(turn: dict[str, Any], where: str) -> InputError:
    role = _field(turn, ROLE_KEYS)
    if not isinstance(role, str):
        return InputError(
            f"{where} has no role. Give each message `role` and `content`, or `from` and `value`."
        )
    if role.strip().casefold() not in ROLES:
        cause = f"has the role {excerpt(role)}"
    else:
        cause = "calls a tool" if _field(turn, ("tool_calls", "function_call")) else "has no content"
    return InputError(
        f"{where} {cause}. Give only system, user and assistant messages with text, or give the whole "
        "conversation as one rendered text and set prompts.chat=false."
    )


def _content(turn: dict[str, Any], where: str) -> str:
    content = _field(turn, CONTENT_KEYS)
    parts = content if isinstance(content, list) else [content]
    texts = [_field(part, ("text",)) if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{where} holds something other than text. Remove it, or put it in quotes.")
    return "\n".join(texts)
