"""What every kind of server is asked, in one set of words."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from gates.engines.server.client import Body, Client
from gates.results.server import Setting

Row = dict[int, float | None]
"""Id -> logprob at one step. Empty where the server gave none. JSON writes a NaN as None."""
PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
"""With the values that switch them off."""


@dataclass
class Card:
    """An entry of /v1/models."""

    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    meta: dict[str, Any] | None = None


@dataclass
class Identity:
    version: str | None = None
    source: str | None = None
    context: int | None = None
    width: int | None = None
    """The model's hidden size."""
    penalties: dict[str, Setting] | None = None
    """The defaults that change greedy decoding. None where it does not tell."""
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    """For greedy tokens, with nothing read from a prefix cache."""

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
    """Fewer tokens were asked of the server than the request's, so the rest takes another."""


class Stream(NamedTuple):
    seconds: list[float]
    """From the request to each event that held tokens."""
    tokens: int


class Api(ABC):
    kind: ClassVar[str]
    scorers: int | None = None
    """The most sequences that it should score at once."""

    def __init__(self, client: Client, card: Card) -> None:
        self.client, self.card = client, card
        self.identity = self.identify()

    @abstractmethod
    def identify(self) -> Identity: ...

    @abstractmethod
    def complete(self, request: Request) -> Completion: ...

    @abstractmethod
    def stream(self, prompt: Sequence[int], count: int) -> Stream:
        """`count` tokens whatever they are, with no logprobs: for timing."""

    def score(
        self, prompt: Sequence[int], sequence: Sequence[int], top_k: int, wanted: Sequence[Sequence[int]]
    ) -> list[Row]:
        """Before each token of `sequence`: the top k, and those of `wanted` that it can give."""
        return [self.next_row([*prompt, *sequence[:step]], top_k) for step in range(len(sequence))]

    def next_row(self, tokens: Sequence[int], top_k: int) -> Row:
        return next(iter(self.complete(Request(tokens, 1, top_k)).rows), {})

    def tokenize(self, text: str, special: bool) -> list[int] | None:
        """`special` adds the start token, as for a user's plain prompt. None where it cannot be asked."""
        return None

    def chat_tokens(self, request: Body) -> list[int] | None:
        """The prompt of a chat request. None where it cannot be asked."""
        return None


def active(values: Mapping[str, Any], neutral: Mapping[str, object]) -> dict[str, Setting]:
    """The numbers among `values` that are not at their `neutral` one."""
    numbers = {name: values[name] for name in neutral if isinstance(values.get(name), int | float)}
    rounded = {name: round(each, 4) if type(each) is float else each for name, each in numbers.items()}
    return {name: each for name, each in rounded.items() if each != neutral[name]}


@dataclass
class Tokenized:
    tokens: list[int]
