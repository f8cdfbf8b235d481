"""The interface that each kind of server implements, with its requests and answers."""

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
    width: int | None = None
    """The model's hidden size."""
    penalties: dict[str, Setting] | None = None
    """The defaults that change greedy decoding. None where it does not tell."""
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class CompletionRequest:
    """A request for `count` greedy tokens that bypasses the prefix cache."""

    prompt: Sequence[int]
    count: int
    top_k: int
    past_end: bool = False
    """Go on after an end token, if the server can without changing its choices."""
    neutral: bool = True
    """Switch the server's default penalties off."""


class Completion(NamedTuple):
    tokens: list[int]
    rows: list[Row]
    ended: bool
    """The server took the last token for an end token."""
    prompt_length: int
    cached: int
    """Tokens of the prompt that came from a prefix cache."""
    partial: bool = False
    """Only some of the tokens were requested from the server. The caller asks again for the rest."""


class Stream(NamedTuple):
    """The timing of a streamed answer."""

    seconds: list[float]
    """From the request to each event that held tokens."""
    tokens: int


@dataclass
class _Tokenized:
    tokens: list[int]


class Api(ABC):
    kind: ClassVar[str]
    scorers: int | None = None
    """The most sequences that it should score at once."""

    def __init__(self, client: Client, card: ModelCard) -> None:
        self.client, self.card = client, card
        self.identity = self.identify()

    @abstractmethod
    def identify(self) -> Identity: ...

    @abstractmethod
    def complete(self, request: CompletionRequest) -> Completion: ...

    @abstractmethod
    def stream(self, prompt: Sequence[int], count: int) -> Stream:
        """Stream `count` tokens without logprobs, to time them."""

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
    return {name: each for name, each in rounded.items() if each != neutral[name]}
