"""Sampled tokens beside the server's raw probabilities, as arrays with a row for each step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gates.chat.statistics import Bools, Floats
from gates.engines.protocols import ABSENT, Top
from gates.engines.server.chat import LEAST_LOGPROB, Exchange

TOP_K = 20
"""The logprobs to ask for at each step, which is vLLM's default limit."""
UNLIKELY = 0.05
"""A token is unlikely below this share of the likeliest one's probability."""


class Tolerance(NamedTuple):
    """How far a healthy sampler may seem to be from what was asked."""

    temperature: float
    """As a share of the inverse temperature."""
    log_odds: float
    margin: float
    """In nats, for the rank of a token."""
    mass: float
    """For the edge of top-p."""
    strays: float
    """The share of tokens that may lie beyond a cut, by more than those margins."""


RAW = Tolerance(temperature=0.01, log_odds=0.1, margin=1e-3, mass=0.01, strays=1e-4)
"""The logprobs are those that the sampler itself saw."""
RESCORED = Tolerance(temperature=0.06, log_odds=0.25, margin=0.5, mass=0.1, strays=0.02)
"""They come from a second pass, which in a quantized server differs from the first by a KL of about 0.02."""


class Event(NamedTuple):
    """Whether each step's token belongs to some set, and that set's raw probability."""

    happened: Bools
    probability: Floats


@dataclass(frozen=True)
class Steps:
    logprobs: Floats
    """[steps, TOP_K], the likeliest first, and minus infinity where there is none."""
    listed: Bools
    """The columns that would be there whichever token was sampled. A server lists the sampled token in place
    of its last, and may list it before others of equal probability."""
    chosen: Bools
    """The column of the sampled token, if it has one."""
    repeated: Bools
    """The columns whose token is in the prompt or earlier in the answer."""
    own: Floats
    """[steps] The sampled token's logprob."""
    tolerance: Tolerance

    def __len__(self) -> int:
        return len(self.own)

    def among(self, columns: Bools) -> Event:
        columns = columns & self.listed
        return Event((columns & self.chosen).sum(1) > 0, (np.exp(self.logprobs) * columns).sum(1))

    def outside(self, columns: Bools) -> Event:
        happened, probability = self.among(columns)
        return Event(~happened, 1 - probability)

    def passed_over(self, margin: float) -> Event:
        """The token is more than `margin` nats below the likeliest."""
        close = self.logprobs >= self.logprobs[:, :1] - margin
        return Event(self.own < self.logprobs[:, 0] - margin, self.outside(close).probability)

    def unlikely(self) -> Event:
        return self.outside(self.logprobs >= self.logprobs[:, :1] + np.log(UNLIKELY))

    def unlisted(self) -> Event:
        return self.outside(self.listed)


def steps_of(exchanges: Iterable[Exchange]) -> Steps:
    logprobs, chosen, repeated, own, edges, rescored = [], [], [], [], [], False
    for exchange in exchanges:
        reply, width = exchange.reply, min(TOP_K, exchange.body.get("top_logprobs", TOP_K))
        seen, rescored = set(reply.prompt), rescored or reply.rescored
        width = TOP_K if reply.rescored else width
        for token, row in zip(reply.tokens, reply.rows, strict=False):
            if len(row) > 2:
                ids = sorted(row, key=row.__getitem__, reverse=True)[:TOP_K]
                padding = [ABSENT] * (TOP_K - len(ids))
                logprobs.append([row.get(each, -np.inf) for each in ids + padding])
                chosen.append([each == token for each in ids + padding])
                repeated.append([each in seen for each in ids + padding])
                own.append(row.get(token, LEAST_LOGPROB))
                edges.append(row[ids[min(width, len(ids)) - 2]])
            seen.add(token)
    table = np.array(logprobs, np.float64).reshape(-1, TOP_K)
    return Steps(
        logprobs=table,
        listed=table > np.array(edges).reshape(-1, 1),
        chosen=np.array(chosen, np.bool_).reshape(-1, TOP_K),
        repeated=np.array(repeated, np.bool_).reshape(-1, TOP_K),
        own=np.array(own, np.float64),
        tolerance=RESCORED if rescored else RAW,
    )


def rows_of(top: Top, tokens: Sequence[int]) -> list[dict[int, float]]:
    """The top logprobs before each of `tokens`, with that token's own if `top` has it."""
    return [
        {
            each: max(logprob, LEAST_LOGPROB)
            for rank, (each, logprob) in enumerate(zip(ids, logprobs, strict=True))
            if each != ABSENT and (rank < TOP_K or each == token)
        }
        for token, ids, logprobs in zip(tokens, top.ids.tolist(), top.logprobs.tolist(), strict=True)
    ]
