"""llama-server's /completion, which gives logprobs only for the tokens that it generates."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar
from urllib.parse import quote

from gates.common.errors import InputError, ServerError
from gates.engines.server.api import (
    PLAIN_SAMPLING,
    Api,
    Completion,
    CompletionRequest,
    Drafts,
    Identity,
    Row,
    Stream,
    active,
)
from gates.engines.server.chat import UNPARSED
from gates.engines.server.client import Body
from gates.engines.server.openai import TokenLogprobs, ids_by_logprobs

PATH = "/completion"
_PENALTIES = {
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "dry_multiplier": 0,
    "xtc_probability": 0,
    "mirostat": 0,
    "typical_p": 1,  # it runs before the temperature, and may drop the likeliest token
    "dynatemp_range": 0,  # a range makes a temperature of 0 positive
    "ignore_eos": False,
}
_ONE_LETTER = [["a", 1e4]]
"""A logit bias that forces the letter a: a whole character always has logprobs, and is no end token."""
_WIDER = 4
"""llama-server cannot score chosen ids, so they are looked up in a top k that is this many times as long."""


@dataclass
class _Defaults:
    n_ctx: int
    params: dict[str, Any]


@dataclass
class _Props:
    default_generation_settings: _Defaults
    total_slots: int
    build_info: str | None = None
    model_path: str | None = None
    model_ftype: str | None = None


@dataclass
class _Timings:
    cache_n: int = 0
    draft_n: int = 0
    draft_n_accepted: int = 0


@dataclass
class _Reply:
    tokens: list[int]
    tokens_evaluated: int
    stop_type: str
    truncated: bool
    timings: _Timings
    completion_probabilities: list[TokenLogprobs] = field(default_factory=list)


@dataclass
class _Chunk:
    stop: bool
    tokens_predicted: int
    timings: _Timings | None = None


@dataclass
class _Slot:
    speculative: bool = False


@dataclass
class _Templated:
    prompt: str


class LlamaCpp(Api):
    kind = "llama_cpp"
    no_penalties: ClassVar[Body] = _PENALTIES | {"logit_bias": []}
    plain_sampling: ClassVar[Body] = PLAIN_SAMPLING | {"top_k": 0, "top_n_sigma": -1}

    def identify(self) -> Identity:
        query = f"?model={quote(self.card.id, safe='')}"
        props = self.client.ask(f"/props{query}", _Props)
        # /props says that there is no speculation, whatever the flags.
        slots = self.client.offered(f"/slots{query}", list[_Slot])
        speculative = any(slot.speculative for slot in slots) if slots else None
        defaults, meta = props.default_generation_settings, self.card.meta or {}
        self.scorers = max(1, props.total_slots)  # more would evict each other's caches at every step
        return Identity(
            version=props.build_info,
            source=props.model_path,
            context=defaults.n_ctx,
            width=meta.get("n_embd"),
            penalties=active(defaults.params, _PENALTIES),
            sampling=active(defaults.params, self.plain_sampling),
            speculative=bool(speculative),
            settings={"total_slots": props.total_slots, "model_ftype": props.model_ftype}
            | {name: meta.get(name) for name in ("n_params", "size")}
            | {"speculative": speculative},
        )

    def complete(self, request: CompletionRequest) -> Completion:
        """The server withholds an answer that is not valid UTF-8. Such an answer is fetched in pieces."""
        try:
            reply = self._ask(self._body(request))
        except ServerError as error:
            if not UNPARSED.search(str(error)):
                raise
            if request.count > 1:
                return self.complete(replace(request, count=request.count // 2))._replace(partial=True)
            row = self.next_row(request.prompt, request.top_k)
            return Completion(list(row)[:1], [row], False, len(request.prompt), 0)
        rows = _aligned(reply.tokens, reply.completion_probabilities)
        ended = reply.stop_type == "eos"
        return Completion(reply.tokens, rows, ended, reply.tokens_evaluated, reply.timings.cache_n)

    def stream(self, prompt: Sequence[int], count: int) -> Stream:
        """Real text, unless that is not valid UTF-8, which the server answers with an error."""
        body = self._body(CompletionRequest(prompt, count, 0)) | {"stream": True, "ignore_eos": True}
        try:
            events = list(self.client.events(PATH, _Chunk, body))
        except ServerError as error:
            if not UNPARSED.search(str(error)):
                raise
            events = list(self.client.events(PATH, _Chunk, body | {"logit_bias": _ONE_LETTER}))
        timings = [chunk.timings for _, chunk in events if chunk.stop and chunk.timings]
        self._drafts += [Drafts(each.draft_n, each.draft_n_accepted) for each in timings]
        tokens = max((chunk.tokens_predicted for _, chunk in events), default=0)
        return Stream([seconds for seconds, _ in events], tokens)

    def chat_fields(self, request: Body, top_k: int | None, cached: bool) -> Body:
        return (
            {"post_sampling_probs": False}
            | ids_by_logprobs(request, top_k)
            | ({} if cached else {"cache_prompt": False})
        )

    def score(
        self, prompt: Sequence[int], sequence: Sequence[int], top_k: int, wanted: Sequence[Sequence[int]]
    ) -> list[Row]:
        """Sends one request for each step. Each finds the earlier steps in the server's cache."""
        rows = []
        for step, ids in enumerate(wanted):
            row = self.next_row([*prompt, *sequence[:step]], _WIDER * top_k, cached=step > 0)
            kept = {*list(row)[:top_k], *ids, sequence[step]}
            rows.append({token: logprob for token, logprob in row.items() if token in kept})
        return rows

    def next_row(self, tokens: Sequence[int], top_k: int, cached: bool = False) -> Row:
        """The server reports the logprobs before the bias is added."""
        body = self._body(CompletionRequest(tokens, 1, top_k)) | {
            "logit_bias": _ONE_LETTER,
            "cache_prompt": cached,
        }
        return next((entry.row for entry in self._ask(body).completion_probabilities), {})

    def tokenize(self, text: str, special: bool) -> list[int] | None:
        return self._tokenized({"content": text, "add_special": special})

    def chat_tokens(self, request: Body) -> list[int] | None:
        """Like the chat endpoint, this drops a template's start token and lets the tokenizer add one."""
        body = {"model": self.card.id, **request}
        answer = self.client.offered("/apply-template", _Templated, body)
        return self.tokenize(answer.prompt, special=True) if answer else None

    def _body(self, request: CompletionRequest) -> Body:
        """Its `ignore_eos` bans the end tokens, so `past_end` is left to the caller."""
        neutral = self.no_penalties | {"samplers": ["temperature"]}
        return {
            "model": self.card.id,
            "prompt": list(request.prompt),
            "n_predict": request.count,
            "temperature": 0,
            "n_probs": request.top_k,
            "post_sampling_probs": False,
            "return_tokens": True,
            "cache_prompt": request.shared_salt is not None,
            **(neutral if request.neutral else {}),
        }

    def _ask(self, body: Body) -> _Reply:
        reply = self.client.ask(PATH, _Reply, body)
        # It also says so where the last token asked for fills the context.
        if reply.truncated and len(body["prompt"]) + body["n_predict"] != self.identity.context:
            raise InputError(
                f"The server at {self.client.url} ran out of context on a prompt of {len(body['prompt']):,} "
                "tokens. Raise its --ctx-size, shorten the prompt, or lower generation.max_new_tokens."
            )
        return reply


def _aligned(tokens: list[int], entries: list[TokenLogprobs]) -> list[Row]:
    """A row for each token. The server omits the logprobs of a token that ends inside a character.

    Entries are matched to tokens by id. An entry that could belong to several steps is dropped.
    """

    def places(ids: list[int], order: range) -> list[int | None]:
        rest = iter(order)
        return [next((step for step in rest if tokens[step] == token), None) for token in ids]

    ids, steps = [entry.id for entry in entries], range(len(tokens))
    earliest, latest = places(ids, steps), places(ids[::-1], steps[::-1])[::-1]
    sure = {at: entry.row for at, last, entry in zip(earliest, latest, entries, strict=True) if at == last}
    return [sure.get(step, {}) for step in steps]
