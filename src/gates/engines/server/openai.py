"""OpenAI's /v1/completions, on a server or gateway that takes token ids and gives them back."""

import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

from pydantic import Field

from gates.common.errors import InputError
from gates.engines.server.api import PENALTIES, Api, Completion, CompletionRequest, Identity, Row, Stream
from gates.engines.server.client import Body

PATH = "/v1/completions"
_ID = re.compile(r"token_id:([0-9]{1,9})")


@dataclass
class Logprob:
    logprob: float | None


@dataclass
class TokenLogprobs(Logprob):
    """A generated token and the top k of its step, as llama.cpp writes them."""

    id: int
    top_logprobs: list["TokenLogprobs"] = field(default_factory=list)

    @property
    def row(self) -> Row:
        return {each.id: each.logprob for each in self.top_logprobs}


@dataclass
class Logprobs:
    tokens: list[str] = field(default_factory=list)
    top_logprobs: list[dict[str, float | None] | None] = field(default_factory=list)
    content: list[TokenLogprobs] | None = None


@dataclass
class Choice:
    finish_reason: str | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None


@dataclass
class Cached:
    cached_tokens: int | None = None


@dataclass
class Usage:
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: Cached | None = None


@dataclass
class Reply:
    choices: Annotated[list[Choice], Field(min_length=1, max_length=1)]
    usage: Usage
    system_fingerprint: str | None = None


@dataclass
class Chunk:
    choices: list[Choice]
    usage: Usage | None = None


class OpenAi(Api):
    kind = "openai"
    # With llama.cpp's name for the penalty, in case it is the server behind the gateway.
    no_penalties: ClassVar[Body] = PENALTIES | {"repeat_penalty": 1}

    def identify(self) -> Identity:
        return Identity(source=self.card.root, context=self.card.max_model_len)

    def complete(self, request: CompletionRequest) -> Completion:
        return self.completion(self.client.ask(PATH, Reply, self.body(request)))

    def stream(self, prompt: Sequence[int], count: int) -> Stream:
        body = self.body(CompletionRequest(prompt, count, 0)) | {"logprobs": None, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        events = list(self.client.events(PATH, Chunk, body))
        counts = [chunk.usage.completion_tokens for _, chunk in events if chunk.usage]
        return Stream([seconds for seconds, chunk in events if chunk.choices], max(counts, default=0))

    def body(self, request: CompletionRequest) -> Body:
        """Omits `ignore_eos`, which on some servers bans the end tokens."""
        return {
            "model": self.card.id,
            "prompt": list(request.prompt),
            "max_tokens": request.count,
            "temperature": 0,
            "logprobs": request.top_k,
            "return_tokens_as_token_ids": True,
            "cache_salt": request.salt,
            **(self.no_penalties if request.neutral else {}),
            **self.extras(request),
        }

    def extras(self, request: CompletionRequest) -> Body:
        """llama.cpp's switch for its cache, in case it is the server behind the gateway."""
        return {"cache_prompt": request.shared_salt is not None}

    def chat_fields(self, request: Body, top_k: int | None, cached: bool) -> Body:
        """Logprobs always, since they name the ids on each server that may be behind a gateway."""
        fields = {} if cached else {"cache_salt": uuid.uuid4().hex, "cache_prompt": False}
        if not request.get("stream"):  # SGLang refuses it in a stream
            fields["return_token_ids"] = True
        return fields | {"return_tokens_as_token_ids": True} | ids_by_logprobs(request, top_k)

    def completion(self, reply: Reply) -> Completion:
        choice, usage = reply.choices[0], reply.usage
        if choice.finish_reason not in ("stop", "length"):
            raise self.client.fault(f"gave up on a request ({self.client.quote(str(choice.finish_reason))})")
        logprobs = choice.logprobs or Logprobs()
        if logprobs.content is not None:
            tokens, rows = [each.id for each in logprobs.content], [each.row for each in logprobs.content]
        else:
            tokens = [self._id(name) for name in logprobs.tokens]
            rows = [{self._id(name): p for name, p in (top or {}).items()} for top in logprobs.top_logprobs]
        if len(tokens) != usage.completion_tokens:
            raise self.client.fault(
                f"gave ids and logprobs for {len(tokens)} of its {usage.completion_tokens} tokens",
                "Give the address of the engine itself, with server.kind=auto.",
            )
        if reply.system_fingerprint:
            self.identity.settings["system_fingerprint"] = reply.system_fingerprint
        cached = (usage.prompt_tokens_details or Cached()).cached_tokens
        return Completion(tokens, rows, choice.finish_reason == "stop", usage.prompt_tokens, cached)

    def _id(self, name: str) -> int:
        if found := _ID.fullmatch(name):
            return int(found[1])
        raise InputError(
            f"The server at {self.client.url} names tokens by their text, which several ids can share. "
            "Gate a server that gives ids: vLLM, SGLang or llama-server, at its own address."
        )


def ids_by_logprobs(request: Body, top_k: int | None) -> Body:
    """The fields that ask a chat for logprobs. llama-server refuses them in a stream with tools."""
    if top_k is None or (request.get("stream") and request.get("tools")):
        return {}
    return {"logprobs": True, "top_logprobs": max(1, top_k)}
