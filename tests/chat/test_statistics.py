"""The tests' scores, by simulation: a healthy sampler reaches a score of s with a probability of exp(-s)."""

import math
from collections import defaultdict

import numpy as np
import pytest
from support.stand_in import sample

from gates.chat import defaults, sampler
from gates.chat.records import Report, Transcript
from gates.chat.statistics import (
    FALSE_ALARMS,
    LIMIT,
    MAX_TESTS,
    mean_test,
    odds_test,
    sign_test,
    two_sample_test,
)
from gates.engines.server.chat import ChatReply, Exchange
from gates.engines.server.remote import Findings


def test_the_limit_splits_one_false_alarm_in_a_thousand_runs():
    assert MAX_TESTS * math.exp(-LIMIT) == pytest.approx(FALSE_ALARMS) == pytest.approx(0.001)


def test_the_sign_test_is_the_binomial_tail():
    assert math.exp(-sign_test(9, 1).score) == pytest.approx(11 / 1024)
    assert (sign_test(14, 0).alarm, sign_test(15, 0).alarm, sign_test(0, 0).score) == (False, True, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["odds", "mean", "two samples"])
def test_a_score_is_as_rare_as_it_claims_at_the_edge_of_healthy(name):
    random = np.random.default_rng(0)

    def draw(count, log_odds):
        expected = random.beta(0.5, 3, count).clip(1e-4, 0.99)
        odds = expected / (1 - expected) * math.exp(log_odds)
        return random.random(count) < odds / (1 + odds), expected

    def score(fault):
        if name == "odds":
            return odds_test(*draw(300, 0.1 + fault), 0.1).score
        if name == "mean":
            return mean_test(random.random(300) < 0.02 * math.exp(fault), 0.02).score
        return two_sample_test(*zip(draw(400, 0.6 + fault), draw(300, 0.5), strict=True), 0.1, 0).score

    scores = np.array([score(0) for _ in range(500 if name == "odds" else 5000)])
    for level in (2, 4, 6, 8):
        assert (scores > level).mean() <= math.exp(-level)
    assert min(score(2.2) for _ in range(20)) > LIMIT


def exchanges(random, probe, fields, steps, noise):
    """One answer from logits in steps of 1/8, as in bf16, with its logprobs listed as vLLM lists them."""
    logits = np.round(8 * random.normal(size=(steps, 60)) * random.uniform(1, 5, (steps, 1))) / 8
    scored = logits + noise * random.normal(size=logits.shape)
    scored -= np.logaddexp.reduce(scored, axis=1, keepdims=True)
    body, reply = {"temperature": 1, "top_logprobs": 20} | fields, ChatReply(rescored=bool(noise))
    for drawn, row, best in zip(logits, scored.tolist(), np.argsort(-scored).tolist(), strict=True):
        token = sample(drawn, body, random)
        reply.tokens.append(token)
        reply.rows.append({each: row[each] for each in list(dict.fromkeys([token, *best[:20]]))[:20]})
    return Exchange(probe, 0, body, reply)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0, 0.3], ids=["raw logprobs", "an FP8 server's second pass"])
def test_healthy_samplers_stay_far_from_the_limit(noise):
    random, scores = np.random.default_rng(1), defaultdict(list)
    usual = {"temperature": 0.7, "top_p": 0.8, "top_k": 20}
    probes = sampler.probes(20) | {defaults.SAMPLING: usual, defaults.PENALTIES: {"temperature": 0}}
    for _ in range(12):
        sides = [
            [exchanges(random, probe, fields, 1000, noise) for probe, fields in probes.items()],
            [exchanges(random, defaults.SAMPLING, usual, 1000, 0)],
        ]
        server, baseline = (Transcript("vllm", 4096, Findings(chat=each)) for each in sides)
        sampler.judge_sampler(server, report := Report())
        defaults.judge_sampling(server, baseline, {}, report)
        defaults.judge_penalties(server, baseline, {}, report)
        for each in report.statistics:
            scores[each["name"]].append(each["score"])
    assert len(scores) == 14
    assert max(map(max, scores.values())) < LIMIT / 2, scores
