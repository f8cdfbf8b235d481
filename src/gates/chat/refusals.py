"""Whether a server fails on a request that its users need."""

from gates.chat.records import OWN, Fault, Report, Transcript
from gates.chat.requests import END
from gates.engines.server.chat import Exchange


def judge_refusals(server: Transcript, baseline: Transcript | None, report: Report) -> None:
    """No request that the baseline's server takes may fail. With no such server, none of the run's may."""
    failed = [each for each in server.exchanges if each.reply.error and not each.reply.unparsed]
    report.add_faults((each, _fault(each, server, baseline)) for each in failed)


def _fault(exchange: Exchange, server: Transcript, baseline: Transcript | None) -> Fault | None:
    body, error = exchange.body, str(exchange.reply.error)
    if exchange.streamed and (whole := server.find(exchange.probe, exchange.number)):
        return None if whole.reply.error else Fault("stream_refused", "refuses to stream an answer", error)
    if not _needed(exchange, server, baseline):
        return None
    taken = " that the baseline's takes" if baseline else ""
    for field, name in (("tools", "tools_refused"), ("response_format", "schema_refused")):
        if body.get(field):
            return Fault(name, f"refuses a request with {field}{taken}", error)
    return Fault("chat_refused", f"refuses a chat request{taken}", error)


def _needed(exchange: Exchange, server: Transcript, baseline: Transcript | None) -> bool:
    if baseline is None:
        # A server error on only some requests of a probe is no missing feature.
        erratic = str(exchange.reply.error).startswith("HTTP 5") and "response_format" not in exchange.body
        return exchange.probe == OWN or (erratic and bool(server.answered(exchange.probe)))
    # The baseline gets only one request of some built-in probes.
    alike = baseline.find(exchange.probe) if exchange.probe != OWN else None
    before = baseline.answer_to(exchange) or alike
    return exchange.probe != END and before is not None and not before.reply.error
