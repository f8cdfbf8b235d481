"""What the parts of the chat check read, and what they write."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from gates.chat.statistics import LIMIT, Test
from gates.common.text import counted
from gates.engines.server.chat import Exchange
from gates.engines.server.remote import Findings
from gates.results.chat import ChatRate, ChatStatistic

OWN = "own"
"""The probe that holds the run's own requests."""


@dataclass(frozen=True)
class Transcript:
    """One server's answers to the probes."""

    kind: str
    context: int
    findings: Findings

    @property
    def exchanges(self) -> list[Exchange]:
        return self.findings.chat or []

    def answered(self, *probes: str) -> list[Exchange]:
        """The first whole answer to each request of `probes`, or of all probes, but for failures."""
        whole = (each for each in self.exchanges if not (each.streamed or each.attempt or each.reply.error))
        return [each for each in whole if each.probe in probes or not probes]

    def find(self, probe: str, number: int = 0, streamed: bool = False, attempt: int = 0) -> Exchange | None:
        key = (probe, number, streamed, attempt)
        return next((e for e in self.exchanges if (e.probe, e.number, e.streamed, e.attempt) == key), None)

    def answer_to(self, other: Exchange) -> Exchange | None:
        """This server's exchange for the request that another server got in `other`."""
        return self.find(other.probe, other.number, other.streamed)


class Difference(NamedTuple):
    name: str
    summary: str
    exchange: Exchange | None
    """A request that shows it."""


class Fault(NamedTuple):
    """What is wrong with one answer."""

    name: str
    what: str
    """Completes "The candidate's server"."""
    detail: str = ""


@dataclass
class Report:
    differences: list[Difference] = field(default_factory=list)
    not_exercised: list[str] = field(default_factory=list)
    statistics: list[ChatStatistic] = field(default_factory=list)
    rates: list[ChatRate] = field(default_factory=list)
    length_tried: int | None = None

    def differs(self, name: str, what: str, exchange: Exchange | None) -> None:
        """`what` completes "The candidate's server". Only the first difference of each name is kept."""
        if all(each.name != name for each in self.differences):
            self.differences.append(Difference(name, f"The candidate's server {what}.", exchange))

    def add_faults(self, faults: Iterable[tuple[Exchange, Fault | None]]) -> None:
        """One difference for each name. Its example is a built-in request if possible, which is no secret."""
        found = sorted(((e, f) for e, f in faults if f), key=lambda pair: pair[0].probe == OWN)
        for exchange, (name, what, detail) in found:
            others = sum(fault.name == name for _, fault in found) - 1
            where = described(exchange) + (f" and {counted(others, 'other')}" if others else "")
            self.differs(name, f"{what}, on {where}" + (f": {detail}" if detail else ""), exchange)

    def alarm(self, name: str, test: Test) -> bool:
        """Records a test. Returns whether it raises an alarm."""
        self.statistics.append(
            {
                "name": name,
                "estimate": test.estimate,
                "samples": test.samples,
                "score": test.score,
                "limit": LIMIT,
            }
        )
        return test.alarm


def described(exchange: Exchange) -> str:
    return f"prompt {exchange.number}" if exchange.probe == OWN else f"a built-in request ({exchange.probe})"
