"""The runner interface of a live server or a recording of one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from datetime import datetime

from gates.common.hashing import digest
from gates.engines.protocols import Description, Generated, Runner
from gates.engines.server.chat import Exchange
from gates.engines.server.client import Body
from gates.results.batch import BatchSide
from gates.results.server import ServerResult, Setting


@dataclass
class Findings:
    """What a run learns of a server besides its generations. A recording keeps it."""

    penalties: dict[str, Setting] | None = None
    """Its defaults that change greedy decoding. None where it does not tell."""
    sampling: dict[str, Setting] | None = None
    """Its other sampling defaults that differ from plain sampling. None where it does not tell."""
    penalized: bool = False
    """It does not tell, but left to its defaults it passes over its likeliest token."""
    extra_ends: set[int] = field(default_factory=set)
    """The tokens that it ended at, and the model does not."""
    missed_ends: set[int] = field(default_factory=set)
    """The model's end tokens that it went on after."""
    not_greedy: int = 0
    """The steps at which it chose another token than its likeliest."""
    refetched: int = 0
    """The steps that came without logprobs."""
    unscored: int = 0
    """Those among them for which it gave none when it was asked again."""
    cache_hits: int | None = None
    """The cached prompt tokens of the requests that may use the prefix cache. None if it does not tell."""
    cached: int = 0
    """The prompts' tokens that it read from a prefix cache."""
    tokenized: dict[str, list[int] | None] = field(default_factory=dict)
    """The digest of a text or a conversation -> its ids."""
    day: datetime = field(default_factory=datetime.now)
    """When it was asked, since a chat template may print the date."""
    batch: BatchSide | None = None
    chat: list[Exchange] | None = None
    """The requests and answers of the chat check. None if it did not run."""


class Remote(Runner, ABC):
    """`generate` gives each sequence its top logprobs, with `settings.batch_size` requests at once."""

    live: bool
    server: ServerResult
    findings: Findings
    notes: list[str]
    paths: dict[str, dict[int, Generated]]
    """Its further answers to the run's prompts: by the path that they took, then by the prompt's index."""

    @abstractmethod
    def tokenize(self, text: str, special: bool = False) -> list[int] | None:
        """A text's ids, or None if the server does not give them. `special` adds the start token."""

    @abstractmethod
    def chat_tokens(self, request: Body) -> list[int] | None:
        """The prompt ids of an OpenAI-style chat request, or None if the server does not give them."""

    def can_answer(self, question: object) -> bool:
        """A recording knows only what it was asked: `[text, special]` for `tokenize`, or a chat request."""
        return self.live or digest(question) in self.findings.tokenized

    def describe(self) -> Description:
        server, found, notes = self.server, self.findings, list(self.notes)
        if found.refetched:
            notes.append(
                f"The server at {server['url']} gave no logprobs at {found.refetched:,} of its steps, so "
                "those were asked for again, each after a prefill."
            )
        if found.cached:
            notes.append(
                f"The server at {server['url']} read {found.cached:,} prompt tokens from its prefix cache, "
                "though it was asked not to."
            )
        name = " ".join(filter(None, (server["kind"], server["version"])))
        return Description(name if self.live else f"{name} (recorded)", [], notes, server=server)
