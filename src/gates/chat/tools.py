"""Whether tool calls and `response_format` work as well as on the baseline's server."""

from collections.abc import Callable, Sequence
from typing import Any

from gates.chat.parsing import NOT_JSON, calls_in, fits, json_of
from gates.chat.records import OWN, Fault, Report, Transcript
from gates.chat.statistics import sign_test
from gates.chat.text import TAG
from gates.common.text import quoted
from gates.engines.server.chat import Exchange

Outcome = Callable[[Exchange], bool | None]
"""None where an answer does not tell."""


def judge_tools(server: Transcript, baseline: Transcript | None, template: str, report: Report) -> None:
    asked = _asked(server, "tools")
    for name, label, outcome in (
        ("tool_calls", "makes a call", _called),
        ("tool_arguments", "makes a call that parses", _call_parses),
        ("tool_arguments", "makes a call that fits its schema", _call_fits),
    ):
        _compare(name, label, outcome, asked, baseline, report, both_ways=outcome is _called)
    free = [each for each in asked if each.body.get("tool_choice", "auto") == "auto"]
    if any(each.reply.calls for each in free):
        return

    def unparsed(exchange: Exchange) -> Fault | None:
        content, before = exchange.reply.content, baseline.answer_to(exchange) if baseline else None
        tagged = exchange.probe == OWN and any(tag in template for tag in TAG.findall(content))
        needed = bool(before and before.reply.calls) if baseline else tagged
        if needed and exchange.reply.finish == "stop" and _holds_call(content, _functions(exchange)):
            return Fault("tool_parser", "leaves a tool call in the content", quoted(content[:60]))
        return None

    report.add_faults((each, unparsed(each)) for each in free)
    forced = any(each.reply.calls for each in asked)
    report.not_exercised.append("a tool call that the model chose" if forced else "tool calls")


def judge_formats(server: Transcript, baseline: Transcript | None, report: Report) -> None:
    """A grammar can enforce all of the built-in schema, but only the JSON syntax of any other."""
    asked = _asked(server, "response_format")
    _compare("response_format", "answers in the schema", _format_fits, asked, baseline, report)
    if all(_format_fits(each) is None for each in asked):
        report.not_exercised.append("response_format")
    # The types of format that the baseline's server enforces, or with no such server, that the run asks for.
    if baseline:
        tried = [(_type(e), _format_fits(e)) for e in _asked(baseline, "response_format") if e.probe != OWN]
        needed = {kind for kind, kept in tried if kept and (kind, False) not in tried}
    else:
        needed = {_type(each) for each in asked if each.probe == OWN}

    def broken(exchange: Exchange) -> Fault | None:
        reply = exchange.reply
        if _type(exchange) not in needed or _format_fits(exchange) is not False:
            return None
        if exchange.probe == OWN and (reply.error or json_of(reply.content) is not NOT_JSON):
            return None
        return Fault(
            "response_format", "does not keep to response_format", reply.error or quoted(reply.content[:60])
        )

    report.add_faults((each, broken(each)) for each in asked)


def _asked(server: Transcript, field: str) -> list[Exchange]:
    """The whole answers to requests with that field, with those whose text the server failed to parse."""
    whole = (each for each in server.exchanges if not (each.streamed or each.attempt))
    return [each for each in whole if each.body.get(field) and (each.reply.unparsed or not each.reply.error)]


def _compare(
    name: str,
    label: str,
    outcome: Outcome,
    asked: Sequence[Exchange],
    baseline: Transcript | None,
    report: Report,
    both_ways: bool = False,
) -> None:
    """On the requests for which both servers have an outcome."""
    rows = []
    for exchange in asked:
        before = baseline.answer_to(exchange) if baseline else None
        ours, theirs = outcome(exchange), outcome(before) if before else None
        if ours is not None and (theirs is not None or not baseline):
            rows.append((exchange, ours, bool(theirs)))
    ours_count, theirs_count = sum(row[1] for row in rows), sum(row[2] for row in rows)
    shown = theirs_count if baseline else None
    report.rates.append({"name": label, "requests": len(rows), "candidate": ours_count, "baseline": shown})
    if not baseline:
        return
    fewer = [exchange for exchange, ours, theirs in rows if theirs and not ours]
    more = [exchange for exchange, ours, theirs in rows if ours and not theirs]
    for direction, these, others in (("less", fewer, more), ("more", more, fewer))[: 1 + both_ways]:
        if report.alarm(f"{label} {direction} often", sign_test(len(these), len(others))):
            what = f"{label} for {ours_count} of {len(rows)} requests, and the baseline's for {theirs_count}"
            report.differs(name, what, these[0])


def _called(exchange: Exchange) -> bool | None:
    reply = exchange.reply
    return bool(reply.calls) if reply.unparsed or not reply.error else None


def _call_parses(exchange: Exchange) -> bool | None:
    reply, names = exchange.reply, _functions(exchange)
    if not reply.calls or reply.finish == "length":
        return None
    return all(each.name in names and isinstance(json_of(each.arguments), dict) for each in reply.calls)


def _call_fits(exchange: Exchange) -> bool | None:
    if not (parses := _call_parses(exchange)):
        return parses
    schemas = _functions(exchange)
    fitting = [fits(json_of(each.arguments), schemas[each.name]) for each in exchange.reply.calls]
    return None if None in fitting else all(fitting)


def _type(exchange: Exchange) -> str:
    return str(exchange.body["response_format"].get("type"))


def _format_fits(exchange: Exchange) -> bool | None:
    reply, wanted = exchange.reply, exchange.body["response_format"]
    if _type(exchange) not in ("json_object", "json_schema") or reply.calls or exchange.body.get("stop"):
        return None
    if reply.error:
        return False if reply.unparsed else None
    schema = (wanted.get("json_schema") or {}).get("schema") or {"type": "object"}
    if reply.finish == "length":  # only the start of a cut answer tells, where a tag or a fence may stand
        start = reply.content.lstrip()[:1]
        return False if start and start not in "{<`" and schema.get("type") == "object" else None
    value = json_of(reply.content)
    return value is not NOT_JSON and fits(value, schema)


def _functions(exchange: Exchange) -> dict[str, Any]:
    """Each tool's name -> the schema of its arguments."""
    functions = (tool.get("function", {}) for tool in exchange.body["tools"])
    return {str(each.get("name")): each.get("parameters") or {} for each in functions}


def _holds_call(content: str, functions: dict[str, Any]) -> bool:
    """Whether the text has a well-formed call. Even a healthy parser leaves a malformed one there."""
    return any(call.name in functions for call in calls_in(content))
