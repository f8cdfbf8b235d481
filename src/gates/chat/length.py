"""Whether a server cuts long answers in silence, or gives a short one to a request that names no length."""

from collections.abc import Mapping
from typing import Any

from gates.chat.records import Report, Transcript
from gates.engines.server.chat import Exchange
from gates.engines.server.client import Body

NAMED, UNNAMED = "long answer", "no length"
LONG = 1024
"""The built-in long answer, in tokens."""
CONTEXT_SLACK = 32
"""An answer that ends this near to the end of the context was cut by the context."""


def asked_for(requests: Mapping[int, Body]) -> int | None:
    """The longest answer that the requests ask for. None if that is short, and some name no length."""
    named = [each.get("max_tokens") for each in requests.values()]
    longest = max(filter(None, named), default=None)
    return longest if longest and (all(named) or longest > LONG) else None


def judge_length(
    server: Transcript,
    baseline: Transcript | None,
    own: Mapping[int, Body],
    model_defaults: Mapping[str, Any],
    report: Report,
) -> None:
    long = server.find(NAMED, streamed=True)
    if long is None:
        return
    tried = long.body["max_tokens"]
    capped = [each for each in server.exchanges if _cut(server, each, each.body.get("max_tokens", 0))]
    cap = min((each.reply.count for each in capped), default=None)
    if capped:
        asked, count = capped[0].body["max_tokens"], capped[0].reply.count
        what = f"cuts an answer at {count:,} tokens, with no error, where {asked:,} are asked for"
        report.differs("length_cap", what, capped[0])
    elif long.reply.count < tried:
        reason = long.reply.error or f"the answer ended by itself after {long.reply.count:,}"
        if (asked_for(own) or 0) > long.reply.count:
            what = f"could not be tried on the {tried:,} tokens that the run's requests ask for ({reason})"
            report.differs("unchecked_length", what, long)
        else:
            report.not_exercised.append(f"an answer of {tried:,} tokens")
    report.length_tried = tried if capped or long.reply.count >= tried else long.reply.count or None

    default = _default(server)
    expected = _default(baseline) if baseline else model_defaults.get("max_new_tokens")
    if default is not None and default != cap and (not isinstance(expected, int) or default < expected):
        whose = "the baseline's" if baseline else "the model's files"
        limit = f"{whose} at {expected:,}" if isinstance(expected, int) else f"{whose} not"
        what = f"cuts an answer at {default:,} tokens where a request names no length, and {limit}"
        report.differs("default_length", what, server.find(UNNAMED, streamed=True))


def _default(server: Transcript) -> int | None:
    """The length at which it cuts a request that names none, if that is below the length that was tried."""
    exchange = server.find(UNNAMED, streamed=True)
    return exchange.reply.count if exchange and _cut(server, exchange, exchange.enough or 0) else None


def _cut(server: Transcript, exchange: Exchange, wanted: int) -> bool:
    reply = exchange.reply
    room = server.context - CONTEXT_SLACK - reply.prompt_length
    return reply.finish == "length" and 0 < reply.count < min(wanted, room)
