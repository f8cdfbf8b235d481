"""Sends the chat check's requests to one live server, and keeps the answers in its findings."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from gates.chat import defaults, length, requests, sampler, streams
from gates.chat.records import OWN, Transcript
from gates.chat.steps import TOP_K, rows_of
from gates.common.hashing import digest
from gates.common.progress import progress
from gates.engines.protocols import Tokens
from gates.engines.server.chat import Exchange
from gates.engines.server.client import Body
from gates.engines.server.live import LiveServer, concurrently
from gates.settings.gate import ChatSettings

ANSWER_TOKENS = 64
"""The length of a built-in request's answer."""
SEED_PAIRS = 24
"""Other users' requests change a server's rounding, so a healthy one may fail to repeat in some pairs."""


@dataclass(frozen=True)
class Plan:
    """What is the same for every server of a run."""

    settings: ChatSettings
    own: Mapping[int, Body]
    """The run's chat requests with their logged fields, by the prompt's number."""
    short_prompts: Tokens
    """A few of the run's prompts, to try a server's default penalties on where it takes no chat."""
    max_new_tokens: int
    concurrency: int
    context: int
    """The model's."""
    end_token: int | None
    template: str
    model_defaults: Mapping[str, Any]
    """The model's generation_config.json."""


class _Probe(NamedTuple):
    name: str
    number: int
    request: Body
    logprobs: bool = False
    enough: int | None = None
    """The tokens after which the stream is closed."""


def send_probes(server: LiveServer, plan: Plan, label: str, judged: bool, by_itself: bool) -> None:
    """A server that is not `judged` is only a reference, and gets fewer requests.

    One that may be judged `by_itself`, with no baseline server, also gets requests that spell out the
    defaults that it should have.
    """
    _Prober(server, plan, label, judged).run(by_itself)


class _Prober:
    def __init__(self, server: LiveServer, plan: Plan, label: str, judged: bool) -> None:
        self._server, self._plan, self._label, self._judged = server, plan, label, judged
        self._exchanges: list[Exchange] = []
        server.findings.chat = self._exchanges
        context = server.server["context"] or plan.context
        self._transcript = Transcript(server.server["kind"], context, server.findings)
        self._plain = server.no_penalties | server.plain_sampling
        self._greedy = server.no_penalties | {"temperature": 0}
        self._top_k = min(TOP_K, server.server["top_k"])
        self._raw, self._room = True, ANSWER_TOKENS
        self._whole: dict[tuple[str, int], _Probe] = {}
        """The probes sent so far that are not streams, by name and number."""

    def run(self, by_itself: bool) -> None:
        self._chat(by_itself)
        tried = any(each.reply.rows for each in self._transcript.answered(defaults.PENALTIES))
        if not tried and self._server.findings.penalties is None:
            self._server.try_defaults(self._plan.short_prompts)

    def _chat(self, by_itself: bool) -> None:
        first = self._send(self._open("first", 0, self._plain | {"max_tokens": 1}))
        self._exchanges.append(first)
        if first.reply.error and not first.reply.unparsed:
            self._send_all(self._own())
            return
        cooled = self._send(self._open("first", 0, self._plain | {"max_tokens": 1, "temperature": 0.5}))
        # Logprobs that come after the temperature now lie twice as far apart.
        self._raw = _spread(cooled) < 1.5 * _spread(first)
        self._room = max(1, self._transcript.context - first.reply.prompt_length - length.CONTEXT_SLACK)
        references = self._references() if by_itself else ()
        # The long answers first, since all else ends before they do.
        self._send_all(chain(self._long(), self._own(), self._sampled(), references, self._built_in()))
        self._send_all(self._stopped())
        self._rescore()
        with progress(f"Chatting alone with the {self._label}"):
            self._repeat_seeds()
            self._repeat_streams()

    def _long(self) -> Iterator[_Probe]:
        chosen, asked = self._plan.settings.answer_tokens, length.asked_for(self._plan.own) or length.LONG
        tokens, unnamed = (min(chosen or each, self._room) for each in (asked, max(asked, length.LONG)))
        request = self._question(0) | self._greedy | {"ignore_eos": True, "stream": True}
        yield _Probe(length.UNNAMED, 0, request, enough=unnamed)
        yield _Probe(length.NAMED, 0, request | {"max_tokens": tokens}, enough=tokens + length.CONTEXT_SLACK)

    def _own(self) -> Iterator[_Probe]:
        plan, answers = self._plan, self._plan.settings.answers
        for number in requests.sample_of(plan.own, answers // 2, 2 * answers):
            request = plan.own[number]
            tokens = min(request.get("max_tokens") or plan.max_new_tokens, plan.max_new_tokens)
            yield from self._both_ways(_Probe(OWN, number, request | {"max_tokens": tokens}))

    def _sampled(self) -> Iterator[_Probe]:
        answers = self._plan.settings.answers
        for name, fields in sampler.probes(self._top_k).items():
            count = 2 * answers if name == sampler.COOL else answers
            # A reference only has to show that it takes such a request.
            yield from self._answers(name, self._plain | fields, count if self._judged else 1)
        yield from self._answers(defaults.SAMPLING, self._server.no_penalties, answers * 3 // 2)
        yield from self._answers(defaults.PENALTIES, {"temperature": 0}, answers // 2)

    def _references(self) -> Iterator[_Probe]:
        answers, own = self._plan.settings.answers, self._plan.model_defaults
        for name, fields in defaults.sampling_references(self._transcript, own).items():
            if name != sampler.PLAIN:
                yield from self._answers(name, self._plain | fields, answers * 3 // 2)
        if penalties := defaults.penalties_of(own):
            yield from self._answers(defaults.MODEL_PENALTIES, self._greedy | penalties, answers // 2)

    def _built_in(self) -> Iterator[_Probe]:
        plan, answers = self._plan, self._plan.settings.answers
        short = self._greedy | {"max_tokens": min(ANSWER_TOKENS, self._room)}
        if "enable_thinking" in plan.template:  # or the reasoning would fill the whole answer
            short["chat_template_kwargs"] = {"enable_thinking": False}
        yield from self._both_ways(_Probe("characters", 0, requests.question(requests.MANY_BYTES) | short))
        if plan.end_token is not None and self._judged:
            ending = {"logit_bias": {str(plan.end_token): 100}, "max_tokens": 2}
            yield from self._both_ways(_Probe(requests.END, 0, self._question(0) | short | ending))
        # Where the template does not show the tools, the model has no reason to call one.
        shown = "tools" in plan.template
        counts = {"auto": answers if shown else 2, "named": answers // 2}
        calling = short | ({"max_tokens": min(2 * ANSWER_TOKENS, self._room)} if shown else {})
        for choice, count in (counts | {"required": answers // 2}).items():
            for number in range(count):
                probe = _Probe(f"tools, {choice}", number, requests.tool_request(number, choice) | calling)
                yield from self._both_ways(probe) if number < 2 else [probe]
        for number in range(max(2, answers // 4)):
            probe = _Probe("format", number, requests.format_request(number) | short)
            yield from self._both_ways(probe) if number == 1 else [probe]

    def _stopped(self) -> Iterator[_Probe]:
        """Repeats some answers with stop strings that span tokens: a piece of the text, and a common one."""
        for number, exchange in enumerate(self._transcript.answered(sampler.COOL)[:2] * self._judged):
            text = exchange.reply.content or exchange.reply.reasoning
            if len(text) >= 16:
                fields = self._plain | sampler.probes(self._top_k)[sampler.COOL]
                fields |= {"seed": exchange.body["seed"], "stop": [text[len(text) // 4 :][:8], ". "]}
                probe = self._open("stop", exchange.number, fields)
                yield from self._both_ways(probe._replace(number=number, logprobs=False))

    def _repeat_seeds(self) -> None:
        hot = self._plain | {"temperature": 2, "top_k": 50, "max_tokens": min(16, self._room)}
        for number in range(SEED_PAIRS):
            probe = self._open(sampler.SEED, number, hot)._replace(logprobs=False)
            self._exchanges += [self._send(probe, attempt) for attempt in (1, 2)]
            if sampler.repeats(self._transcript):
                return

    def _repeat_streams(self) -> None:
        for whole in streams.unexplained(self._transcript):
            pair = self._both_ways(self._whole[whole.probe, whole.number])
            self._exchanges += [self._send(probe, attempt) for attempt in streams.ATTEMPTS for probe in pair]

    def _rescore(self) -> None:
        """Where most steps have no raw logprobs, the server scores the sampled tokens in a second pass."""
        sampled = self._transcript.answered(*{each.name for each in self._whole.values() if each.logprobs})
        given = sum(bool(row) for each in sampled for row in each.reply.rows)
        if 2 * given >= sum(len(each.reply.tokens) for each in sampled):
            return
        replies = [each.reply for each in sampled if each.reply.has_all_tokens and each.reply.prompt]
        prompts, sequences = [each.prompt for each in replies], [each.tokens for each in replies]
        with progress(f"Scoring the {self._label}'s chats", sum(map(len, sequences))) as advance:
            tops = self._server.score_top(prompts, sequences, self._plan.concurrency, [], advance)
        for reply, top in zip(replies, tops, strict=True):
            reply.rescored, reply.rows = True, rows_of(top, reply.tokens)

    def _question(self, number: int) -> Body:
        return requests.open_question(number + 7 * self._plan.settings.seed)

    def _open(self, name: str, number: int, fields: Body) -> _Probe:
        request = self._question(number) | {"max_tokens": min(ANSWER_TOKENS, self._room)} | fields
        return _Probe(name, number, request, logprobs=True)

    def _answers(self, name: str, fields: Body, count: int) -> Iterator[_Probe]:
        return (self._open(name, number, fields) for number in range(count))

    def _both_ways(self, probe: _Probe) -> list[_Probe]:
        return [probe, probe._replace(request=probe.request | {"stream": True})][: 1 + self._judged]

    def _send_all(self, probes: Iterable[_Probe]) -> None:
        listed = list(probes)
        self._whole |= {(each.name, each.number): each for each in listed if "stream" not in each.request}
        sizes = [each.enough or each.request["max_tokens"] for each in listed]
        sent = {}
        with progress(f"Chatting with the {self._label}", sum(sizes)) as advance:
            for index, exchange in concurrently(
                lambda i: self._send(listed[i]), len(listed), self._plan.concurrency
            ):
                sent[index] = exchange
                advance(sizes[index])
        self._exchanges += [sent[index] for index in range(len(listed))]

    def _send(self, probe: _Probe, attempt: int = 0) -> Exchange:
        """Each request has its own seed: a server with a fixed default seed would correlate its answers."""
        seed = int(digest([self._plan.settings.seed, probe.name, probe.number])[:7], 16)
        request, top_k = {"seed": seed} | probe.request, self._top_k * (probe.logprobs and self._raw)
        body, reply = self._server.chat(request, top_k, not attempt, probe.enough)
        if reply.tokens and not (reply.prompt or probe.enough):
            ids = self._server.chat_tokens(probe.request) or []
            reply.prompt = ids if len(ids) == reply.prompt_length else []
        return Exchange(probe.name, probe.number, body, reply, attempt, probe.enough)


def _spread(exchange: Exchange) -> float:
    """The distance between the first step's likeliest token and its tenth."""
    best = sorted(next(iter(exchange.reply.rows), {}).values(), reverse=True)[:10]
    return best[0] - best[-1] if best else 0.0
