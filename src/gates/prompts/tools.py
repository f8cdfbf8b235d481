"""Tools and their calls, as logs and datasets hold them -> OpenAI's form."""

from typing import Any

from gates.common.errors import InputError
from gates.prompts.source import Source, excerpt
from gates.prompts.values import data_of, is_blank


def read_tools(value: Any, where: str) -> list[dict[str, Any]] | None:
    tools = data_of(value)
    if is_blank(tools):
        return None
    if not isinstance(tools, list):
        raise InputError(
            f"{where} has {excerpt(str(value))} as its tools. Give a list of functions, in JSON."
        )
    return [_function(tool, "tool", where) for tool in tools]


def read_calls(value: Any, where: str, source: Source) -> list[dict[str, Any]]:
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
    raise InputError(
        f"{where} has the {what} {excerpt(str(value))}, which is no function with a name. Give it as "
        '{"type": "function", "function": {"name": ...}}.'
    )
