"""Whether a streamed answer adds up to the whole one.

Two requests may generate other tokens on a healthy server, even from one seed. So a stream is compared with
the whole answer only where their tokens are known to be the same, and otherwise with its own tokens. Where it
has no ids, the two are sent again, alone, and a mismatch counts only if it repeats exactly.
"""

import json
from collections.abc import Iterator

from gates.chat.records import Fault, Report, Transcript
from gates.chat.text import TAG, UNFINISHED_TAG, Speller, contrast, text_fault
from gates.common.text import quoted
from gates.engines.server.chat import ChatReply, Exchange, ToolCall

ATTEMPTS = (1, 2)
_MOST_REPEATED = 4


def judge_streams(server: Transcript, speller: Speller, report: Report) -> None:
    pairs = list(_pairs(server))
    report.add_faults((stream, _fault(server, whole, stream, speller)) for whole, stream in pairs)
    if not pairs:
        report.not_exercised.append("streams")
    elif not any(speller.splits_characters(whole.reply) for whole, _ in pairs):
        report.not_exercised.append("a streamed character of several tokens")


def unexplained(server: Transcript) -> list[Exchange]:
    """Some of the whole answers whose stream differs, and does not show whether its tokens do."""
    found = [
        whole
        for whole, stream in _pairs(server)
        if not (whole.reply.has_all_tokens and stream.reply.has_all_tokens) and _mismatch(whole, stream)
    ]
    # Calls first, since a fault in them shows in few answers.
    return sorted(found, key=lambda each: not each.reply.calls)[:_MOST_REPEATED]


def _pairs(server: Transcript) -> Iterator[tuple[Exchange, Exchange]]:
    for whole in server.answered():
        if (stream := server.find(whole.probe, whole.number, streamed=True)) and not stream.reply.error:
            yield whole, stream


def _fault(server: Transcript, whole: Exchange, stream: Exchange, speller: Speller) -> Fault | None:
    if stream.reply.finish is None:
        return Fault("stream_finish", "ends a stream with no finish reason")
    if whole.reply.has_all_tokens and stream.reply.has_all_tokens:
        if whole.reply.tokens == stream.reply.tokens:
            return _mismatch(whole, stream)
        # A stream sends a call before it knows whether that will parse, so only plain text is judged.
        fault = None if whole.body.get("tools") or text_fault(whole, speller) else text_fault(stream, speller)
        return fault and Fault("stream_text", f"{fault.what} in a stream", fault.detail)
    again = [
        [server.find(whole.probe, whole.number, way, each) for way in (False, True)] for each in ATTEMPTS
    ]
    pairs = [(a, b) for a, b in again if a and b and not (a.reply.error or b.reply.error)]
    if len(pairs) < len(ATTEMPTS) or len({(_text(a.reply), _text(b.reply)) for a, b in pairs}) > 1:
        return None
    first, second = pairs[0]
    tokens = iter(first.reply.tokens)
    parted = first.reply.has_all_tokens and not all(each in tokens for each in second.reply.tokens)
    return None if parted else _mismatch(first, second)


def _mismatch(whole: Exchange, stream: Exchange) -> Fault | None:
    ours, theirs, cut = whole.reply, stream.reply, whole.reply.finish == "length"
    if whole.body.get("tools") and (cut or (not ours.calls and TAG.search(ours.content))):
        return (
            None  # an unfinished or malformed call is text in a whole answer, and may be a call in a stream
        )
    if list(map(_parsed, ours.calls)) != list(map(_parsed, theirs.calls)):
        detail = f"it streams {_calls(theirs)}, and the whole answer has {_calls(ours)}"
        return Fault("stream_tool_calls", "streams other tool calls than it gives in a whole answer", detail)
    fields = {"reasoning": (ours.reasoning, theirs.reasoning), "content": (ours.content, theirs.content)}
    if cut and theirs.reasoning and not ours.reasoning:  # some parsers need the closing tag in a whole answer
        fields = {"reasoning": (TAG.sub("", ours.content), TAG.sub("", theirs.reasoning))}
    for name, texts in fields.items():
        expected, given = (text.strip() for text in texts)
        if given != expected and not _excused(whole, expected, given):
            what = f"streams other {name} than it gives in a whole answer"
            return Fault("stream_text", what, contrast(given, expected))
    if ours.finish != theirs.finish:
        detail = f"`{theirs.finish}`, not `{ours.finish}`"
        return Fault("stream_finish", "ends a stream for another reason than the whole answer", detail)
    return None


def _excused(whole: Exchange, expected: str, given: str) -> bool:
    """A stream may pass on the text after a call, or end while it waits for a tag or a stop string."""
    if whole.reply.calls and given.startswith(expected):
        return not TAG.search(given[len(expected) :])
    missing = expected[len(given) :].strip()
    waiting = UNFINISHED_TAG.fullmatch(missing) or any(
        stop.strip().startswith(missing) for stop in whole.body.get("stop") or ()
    )
    return (
        whole.reply.finish == "length" and expected.startswith(given) and bool(waiting or missing == "\ufffd")
    )


def _parsed(call: ToolCall) -> tuple[str, object]:
    """A stream passes on the model's own spacing."""
    try:
        return call.name, json.loads(call.arguments)
    except (ValueError, RecursionError):
        return call.name, call.arguments.strip()


def _calls(reply: ChatReply) -> str:
    return ", ".join(quoted(f"{each.name}({each.arguments})"[:60]) for each in reply.calls[:3]) or "none"


def _text(reply: ChatReply) -> str:
    return repr((reply.content, reply.reasoning, reply.calls, reply.finish))
