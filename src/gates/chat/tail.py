"""Whether sampled tokens are far less likely under the other side, which a top-k bound of KL cannot see."""

from collections.abc import Sequence

import numpy as np
import torch

from gates.chat.records import Report
from gates.chat.statistics import mean_test
from gates.chat.steps import rows_of
from gates.common.progress import progress
from gates.engines.protocols import Runner, Top
from gates.engines.server.chat import Exchange

LEAST_KL = 0.02
"""The limit under a gate with a smaller budget or none: the distance of a healthy FP8 server from itself."""
FAR, FARTHEST = 2.0, 10.0
"""A token counts from the first of these log ratios, and no token counts for more than the second."""


def judge_tail(
    sampled: Sequence[Exchange], scorer: Runner, batch_size: int, max_kl: float | None, report: Report
) -> None:
    """`sampled` holds one side's plain samples, and `scorer` is the other side.

    With d as the log ratio of the two sides' probabilities for a sampled token, the mean of d - 1 + exp(-d)
    is the KL. No term is negative, so the terms of the far tokens alone are a lower bound.
    """
    usable = [each for each in sampled if each.reply.has_all_tokens and each.reply.prompt and each.reply.rows]
    if not usable:
        report.not_exercised.append("the other side's scores of sampled tokens")
        return
    replies, limit = [each.reply for each in usable], max(max_kl or 0, LEAST_KL)
    prompts, sequences = [each.prompt for each in replies], [each.tokens for each in replies]
    wanted = [Top(torch.tensor(each)[:, None], torch.zeros(len(each), 1)) for each in sequences]
    with progress("Scoring sampled tokens", sum(map(len, sequences))) as advance:
        tops = scorer.score_top(prompts, sequences, batch_size, wanted, advance)
    # A token that the scorer does not list is at most as likely as its last.
    ratios = np.array(
        [
            own[token] - other.get(token, min(other.values()))
            for reply, top in zip(replies, tops, strict=True)
            for token, own, other in zip(reply.tokens, reply.rows, rows_of(top, reply.tokens), strict=True)
            if token in own and other
        ]
    )
    far = np.nan_to_num(ratios, nan=FARTHEST).clip(0, FARTHEST)
    terms = np.where(far > FAR, far - 1 + np.exp(-far), 0)
    test = mean_test(terms / FARTHEST, min(limit / FARTHEST, 1))
    if report.alarm("KL of the tail", test := test._replace(estimate=FARTHEST * test.estimate)):
        what = (
            f"differs from the baseline in its tail: {(far > FAR).mean():.1%} of sampled tokens are far less "
            f"likely on the other side. That alone is a KL of {test.estimate:.3g}, and the limit is {limit:g}"
        )
        report.differs("tail", what, usable[0])
