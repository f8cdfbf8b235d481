"""The interface that each kind of server implements, with its requests and answers."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from gates.engines.server.client import Body, Client
from gates.results.server import Setting

Row = dict[int, float | None]
"""Id -> logprob at one step. Empty where the server gave none. JSON writes a NaN as None."""
PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
"""OpenAI-style penalties, each with the value that switches it off."""
PLAIN_SAMPLING = {"temperature": 1, "top_k": -1, "top_p": 1, "min_p": 0}
"""The settings under which a server samples from the model's own probabilities."""


@dataclass
class ModelCard:
    """An entry of /v1/models."""

    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    meta: dict[str, Any] | None = None


@dataclass
class Identity:
    """What a server reports about itself."""

    version: str | None = None
    source: str | None = None
    context: int | None = None
    longest_prompt: int | None = None
    """Where that is less than the context allows."""
    width: int | None = None
    """The model's hidden size."""
    penalties: dict[str, Setting] | None = None
    """The defaults that change greedy decoding. None where it does not tell."""
    sampling: dict[str, Setting] | None = None
    """Its other sampling defaults that differ from plain sampling. None where it does not tell."""
    speculative: bool = False
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class CompletionRequest:
    """A request for `count` greedy tokens."""

    prompt: Sequence[int]
    count: int
    top_k: int
    past_end: bool = False
    """Go on after an end token, if the server can without changing its choices."""
    neutral: bool = True
    """Switch the server's default penalties off."""
    shared_salt: str | None = None
    """Requests with the same salt may share the prefix cache. With none, a request bypasses it."""

    @property
    def salt(self) -> str:
        return self.shared_salt or uuid.uuid4().hex


class Completion(NamedTuple):
    tokens: list[int]
    rows: list[Row]
    ended: bool
    """The server took the last token for an end token."""
    prompt_length: int
    cached: int | None
    """Tokens of the prompt that came from a prefix cache. None where the server does not tell."""
    partial: bool = False
    """Only some of the tokens were requested from the server. The caller asks again for the rest."""


class Stream(NamedTuple):
    """The timing of a streamed answer."""

    seconds: list[float]
    """From the request to each event that held tokens."""
    tokens: int


class Drafts(NamedTuple):
    """The counts of speculative decoding."""

    proposed: int = 0
    accepted: int = 0


@dataclass
class _Tokenized:
    tokens: list[int]


class Api(ABC):
    kind: ClassVar[str]
    scorers: int | None = None
    """The most sequences that it should score at once."""
    no_penalties: ClassVar[Mapping[str, Any]] = PENALTIES
    """The fields of a request that switch off all that can change a greedy answer."""
    plain_sampling: ClassVar[Mapping[str, Any]] = PLAIN_SAMPLING

    def __init__(self, client: Client, card: ModelCard) -> None:
        self.client, self.card = client, card
        self._drafts: list[Drafts] = []
        self.identity = self.identify()

    @abstractmethod
    def identify(self) -> Identity: ...

    @abstractmethod
    def complete(self, request: CompletionRequest) -> Completion: ...

    @abstractmethod
    def stream(self, prompt: Sequence[int], count: int) -> Stream:
        """Stream `count` tokens without logprobs, to time them."""

    @abstractmethod
    def chat_fields(self, request: Body, top_k: int | None, cached: bool) -> Body:
        """The fields that make a chat give its ids and `top_k` logprobs. None is for a counted stream."""

    def drafts(self) -> Drafts:
        """Running totals, which include every call of `stream` so far."""
        return Drafts(*map(sum, zip(*self._drafts, strict=True)))

    def score(
        self, prompt: Sequence[int], sequence: Sequence[int], top_k: int, wanted: Sequence[Sequence[int]]
    ) -> list[Row]:
        """The logprobs before each token of `sequence`: the top k, and the `wanted` ids where possible."""
        return [self.next_row([*prompt, *sequence[:step]], top_k) for step in range(len(sequence))]

    def next_row(self, tokens: Sequence[int], top_k: int) -> Row:
        return next(iter(self.complete(CompletionRequest(tokens, 1, top_k)).rows), {})

    def tokenize(self, text: str, special: bool) -> list[int] | None:
        """A text's ids, or None if the server has no such endpoint. `special` adds the start token."""
        return None

    def chat_tokens(self, request: Body) -> list[int] | None:
        """The prompt ids of a chat request, or None if the server has no such endpoint."""
        return None

    def _tokenized(self, body: Body) -> list[int] | None:
        answer = self.client.offered("/tokenize", _Tokenized, {"model": self.card.id, **body})
        return answer.tokens if answer else None


def active(values: Mapping[str, Any], neutral: Mapping[str, object]) -> dict[str, Setting]:
    """The numeric settings in `values` that differ from their `neutral` value."""
    numbers = {name: values[name] for name in neutral if isinstance(values.get(name), int | float)}
    rounded = {name: round(each, 4) if type(each) is float else each for name, each in numbers.items()}
    if rounded.get("top_k") in (0, -1):  # both switch it off
        del rounded["top_k"]
    return {name: each for name, each in rounded.items() if each != neutral[name]}
