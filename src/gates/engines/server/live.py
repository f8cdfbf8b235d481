"""A running server as a runner. It sends requests concurrently, and validates every answer."""

import math
import operator
import threading
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from multiprocessing.pool import ThreadPool
from typing import TypeVar

import numpy as np
import torch

from gates.checkpoint import Model
from gates.common.errors import InputError
from gates.common.hashing import digest
from gates.engines.protocols import ABSENT, Advance, Generated, Tokens, Top
from gates.engines.server.api import Api, Completion, CompletionRequest, Drafts, Row, Stream
from gates.engines.server.chat import ChatReply, send_chat
from gates.engines.server.client import Body
from gates.engines.server.recording import conditions_of, write_recording
from gates.engines.server.remote import Findings, Remote
from gates.results.server import ServerResult
from gates.settings.generation import GenerationSettings

TIE = 1e-3
"""Two logprobs that are closer than this count as a tie."""
REFETCHED_TIE = 1.0
"""Likewise, for a token of decode and logprobs that had to be fetched again, in prefill."""
MAX_MASS = 1.02
"""The largest accepted sum of one step's probabilities. From logprobs in bf16, the sum can exceed 1."""
_PENALTY_STEPS = 48
_LEAST_FOLLOWED = 8

T = TypeVar("T")


class LiveServer(Remote):
    live = True

    def __init__(self, api: Api, model: Model, server: ServerResult) -> None:
        self._api, self._client, self._model = api, api.client, model
        self.server, self.settings, self.notes = server, api.client.settings, []
        self.findings = Findings(penalties=api.identity.penalties, sampling=api.identity.sampling)
        self.no_penalties, self.plain_sampling = dict(api.no_penalties), dict(api.plain_sampling)
        self.speculative = api.identity.speculative
        self.paths = {}
        self._salt = uuid.uuid4().hex
        self._lock = threading.Lock()
        self._first: tuple[Body, list[Generated]] | None = None
        """The first generation, which is the one to record. Later ones belong to the checks."""

    def generate(
        self,
        prompts: Tokens,
        settings: GenerationSettings,
        end_tokens: Collection[int],
        on_progress: Advance | None = None,
        *,
        through_cache: bool = False,
    ) -> list[Generated]:
        """With `through_cache`, a request may reuse what earlier such requests left in the prefix cache."""
        salt = self._salt if through_cache else None
        self._require_room(max(map(len, prompts), default=0), settings.max_new_tokens)
        results = [Generated()] * len(prompts)
        for index, result in concurrently(
            lambda index: self._generate(prompts[index], settings, end_tokens, salt),
            len(prompts),
            settings.batch_size,
        ):
            results[index] = result
            if on_progress:
                on_progress(settings.max_new_tokens)
        self._first = self._first or (conditions_of(prompts, settings, end_tokens), results)
        return results

    def decode_along(
        self,
        prompts: Tokens,
        sequences: Tokens,
        settings: GenerationSettings,
        end_tokens: Collection[int],
        on_progress: Advance | None = None,
        through_cache: bool = False,
    ) -> list[Top]:
        """The logprobs before each token of `sequences`, from decode, which `score_top` does not run.

        A server cannot be fed tokens in decode. So it generates, and starts again wherever it leaves them.
        """

        def follow(index: int) -> Top:
            sequence, tops, count = sequences[index], [_top([], self.server["top_k"])], len(sequences[index])
            while (done := sum(len(top.ids) for top in tops)) < len(sequence):
                wanted = replace(settings, max_new_tokens=min(count, len(sequence) - done))
                fed, salt = [*prompts[index], *sequence[:done]], self._salt if through_cache else None
                own = self._generate(fed, wanted, end_tokens, salt)
                assert own.top is not None
                agreed = sum(takewhile(bool, map(operator.eq, own.tokens, sequence[done:])))
                tops.append(Top(*(part[: agreed + 1] for part in own.top)))
                if not own.finite and agreed == len(own.tokens):
                    tops.append(_top([{0: math.nan}], self.server["top_k"]))
                count = max(_LEAST_FOLLOWED, 4 * agreed)  # what it generates after it has left them is wasted
            if on_progress:
                on_progress(settings.max_new_tokens)
            return Top(*map(torch.cat, zip(*tops, strict=True)))

        self._require_room(max(map(len, prompts), default=0), settings.max_new_tokens)
        found = dict(concurrently(follow, len(prompts), settings.batch_size))
        return [found[index] for index in range(len(prompts))]

    def score_top(
        self,
        prompts: Tokens,
        sequences: Tokens,
        batch_size: int,
        wanted: Sequence[Top],
        on_progress: Advance | None = None,
    ) -> list[Top]:
        def score(index: int) -> Top:
            sequence, top_k = sequences[index], self.server["top_k"]
            if not sequence:
                return _top([], top_k)
            self._require_room(len(prompts[index]), len(sequence))
            given = wanted[index].ids[: len(sequence)].tolist() if wanted else []
            ids = [[token for token in row if token != ABSENT] for row in given]
            rows = self._api.score(prompts[index], sequence, top_k, ids + [[]] * (len(sequence) - len(ids)))
            if len(rows) != len(sequence) or not all(map(_finite, rows)):
                raise self._client.fault("did not give finite logprobs for each token that it was to score")
            self._require_logprobs(rows)
            return _top(rows, max(top_k, *map(len, rows)))

        workers = min(batch_size, self._api.scorers or batch_size)
        tops = {}
        for index, top in concurrently(score, len(prompts), workers):
            tops[index] = top
            if on_progress:
                on_progress(len(sequences[index]))
        return [tops[index] for index in range(len(prompts))]

    def stream(self, prompts: Tokens, count: int) -> list[Stream]:
        """Stream `count` tokens for all prompts at once, to time them."""
        together = concurrently(lambda i: self._api.stream(prompts[i], count), len(prompts), len(prompts))
        streams = [stream for _, stream in together]
        if not all(each.seconds and each.tokens == count for each in streams):
            raise self._client.fault(
                f"did not stream the {count} tokens that were to be timed",
                "Lower gate.throughput.steps, or set gate.throughput.enabled=false.",
            )
        return streams

    def drafts(self) -> Drafts:
        """Running totals of speculative decoding, to read before and after calls of `stream`."""
        return self._api.drafts()

    def chat(
        self, request: Body, top_k: int = 0, cached: bool = True, enough: int | None = None
    ) -> tuple[Body, ChatReply]:
        """Sends a chat request under the served model's name. Returns the body as sent, and the reply.

        The reply has its ids, and `top_k` logprobs at each step if the server gives them. With `enough`, the
        request is a stream that is only counted, and it is closed after that many tokens.
        """
        if request.get("stream"):
            request = request | {"stream_options": {"include_usage": True}}
        fields = self._api.chat_fields(request, top_k if enough is None else None, cached)
        body = {"model": self._api.card.id, **request, **fields}
        reply = send_chat(self._client, body, enough)
        self._require_known([*reply.prompt, *reply.tokens])
        self._require_logprobs([dict(row) for row in reply.rows])
        return body, reply

    def try_defaults(self, prompts: Tokens) -> None:
        """Find out by their effect whether its completions have default penalties."""
        context, top_k = (
            min(self.server["context"] or self._model.context, self._model.context),
            self.server["top_k"],
        )

        def penalized(index: int) -> bool:
            count = min(_PENALTY_STEPS, context - len(prompts[index]))
            answer = self._api.complete(CompletionRequest(prompts[index], count, top_k, True, neutral=False))
            return any(map(_passed_over, answer.tokens, answer.rows))

        self.findings.penalized = any(dict(concurrently(penalized, len(prompts), len(prompts))).values())

    def tokenize(self, text: str, special: bool = False) -> list[int] | None:
        return self._remembered([text, special], lambda: self._api.tokenize(text, special))

    def chat_tokens(self, request: Body) -> list[int] | None:
        return self._remembered(request, lambda: self._api.chat_tokens(request))

    def finish(self) -> None:
        self._client.close()
        if self.settings.record is not None:
            assert self._first is not None, "a server is recorded once it has generated"
            write_recording(self.settings.record, self, *self._first)
            self.notes.append(f"The server at {self._client.url} was recorded in {self.settings.record}.")

    def _remembered(self, question: object, ask: Callable[[], list[int] | None]) -> list[int] | None:
        known, key = self.findings.tokenized, digest(question)
        if key not in known:
            known[key] = ask()
            self._require_known(known[key] or ())
        return known[key]

    def _generate(
        self, prompt: Sequence[int], settings: GenerationSettings, ends: Collection[int], salt: str | None
    ) -> Generated:
        """If the server stops at a token that is not in `ends`, another request continues the sequence."""
        tokens: list[int] = []
        rows: list[Row] = []
        top_k, limit, found = self.server["top_k"], settings.max_new_tokens, self.findings
        while True:
            request = CompletionRequest(
                [*prompt, *tokens], limit - len(tokens), top_k, not settings.stop_at_eos, shared_salt=salt
            )
            answer = self._complete(request)
            for step, (token, given) in enumerate(zip(answer.tokens, answer.rows, strict=True), 1):
                row = given or self._api.next_row([*prompt, *tokens], top_k)
                if not _finite(row):
                    return Generated(tokens, False, _top(rows, top_k))
                self._require_logprobs([row])
                tokens.append(token)
                rows.append({token: row[token], **row} if token in row else row)  # it wins its ties
                with self._lock:
                    found.refetched += not given
                    found.unscored += not row
                    found.not_greedy += _passed_over(token, row, TIE if given else REFETCHED_TIE)
                if settings.stop_at_eos and token in ends:
                    if step < len(answer.tokens):
                        found.missed_ends.add(token)
                    return Generated(tokens, True, _top(rows, top_k))
            if answer.ended and tokens[-1] not in ends:
                found.extra_ends.add(tokens[-1])
            if len(tokens) == limit:
                return Generated(tokens, True, _top(rows, top_k))

    def _complete(self, request: CompletionRequest) -> Completion:
        answer = self._api.complete(request)
        count = len(answer.tokens)
        if answer.prompt_length != len(request.prompt):
            raise InputError(
                f"The server at {self._client.url} read {answer.prompt_length:,} tokens of a prompt that has "
                f"{len(request.prompt):,}. Start it so that it neither cuts prompts nor adds to them."
            )
        if not 0 < count <= request.count or (count < request.count and not (answer.ended or answer.partial)):
            raise self._client.fault(
                f"gave {count} tokens where {request.count} were asked for, and no end token",
                "If it caps its answers, lift the cap or lower generation.max_new_tokens.",
            )
        if len(answer.rows) != count:
            raise self._client.fault(f"gave logprobs for {len(answer.rows)} of its {count} tokens")
        self._require_known(answer.tokens)
        with self._lock:
            if request.shared_salt is None:
                self.findings.cached += answer.cached or 0
            elif answer.cached is not None:
                self.findings.cache_hits = (self.findings.cache_hits or 0) + answer.cached
        return answer

    def _require_logprobs(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._require_known(row)
            if not are_logprobs(row):
                raise self._client.fault("gave probabilities that add up to more than 1")

    def _require_known(self, ids: Collection[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self._model.vocab_size:
            raise InputError(
                f"The server at {self._client.url} serves another model: it gave an id that is none of the "
                f"{self._model.vocab_size:,} of {self._model.name}. Check model.path and server.model."
            )

    def _require_room(self, length: int, count: int) -> None:
        if (context := self.server["context"]) and length + count > context:
            raise InputError(
                f"A prompt has {length:,} tokens, and with {count:,} new ones that is past the context of "
                f"{context:,} of the server at {self._client.url}. Shorten the prompt, lower "
                "generation.max_new_tokens, or give the server more."
            )


def are_logprobs(row: Row) -> bool:
    return sum(math.exp(min(each, 1)) for each in row.values() if each is not None) <= MAX_MASS


def _finite(row: Row) -> bool:
    """A token that is masked has a logprob of minus infinity, which is no fault."""
    return all(each is not None and each < math.inf for each in row.values())


def _passed_over(token: int, row: Row, tie: float = TIE) -> bool:
    known = {each: logprob for each, logprob in row.items() if logprob is not None}
    return bool(known) and known.get(token, -math.inf) < max(known.values()) - tie


def _top(rows: Sequence[Row], width: int) -> Top:
    ids = np.full((len(rows), width), ABSENT, np.int64)
    logprobs = np.full((len(rows), width), -np.inf, np.float32)
    for step, row in enumerate(rows):
        values = np.array(list(row.values()), np.float64).clip(min=np.finfo(np.float32).min)
        order = np.argsort(-values, kind="stable")[:width]
        ids[step, : len(order)], logprobs[step, : len(order)] = np.array(list(row))[order], values[order]
    return Top(torch.from_numpy(ids), torch.from_numpy(logprobs))


def concurrently(work: Callable[[int], T], count: int, workers: int) -> Iterator[tuple[int, T]]:
    """Yields (index, result) as each ends. An error or an interrupt does not wait for requests under way."""
    with ThreadPool(max(1, min(workers, count))) as pool:
        yield from pool.imap_unordered(lambda index: (index, work(index)), range(count))
