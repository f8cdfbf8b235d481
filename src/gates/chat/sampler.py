"""Whether temperature, top-k, top-p and a seed do what a request asks, with no hidden penalty or cut."""

import numpy as np

from gates.chat.records import Report, Transcript
from gates.chat.statistics import Bools, Test, mean_test, odds_test, tilt_test
from gates.chat.steps import Steps, steps_of
from gates.engines.server.client import Body

PLAIN, COOL, TOP_K, TOP_P, SEED = "plain", "cool", "top-k", "top-p", "seed"
_LEAST_SEEDED_TOKENS = 8
"""A shorter answer may repeat by chance."""


def probes(logprobs: int) -> dict[str, Body]:
    """Each probe's changes to plain sampling, for a server that gives so many logprobs."""
    return {
        PLAIN: {},
        COOL: {"temperature": 0.6},
        TOP_K: {"temperature": 1.5, "top_k": max(1, min(12, logprobs - 2))},
        # At a temperature of 1, it does not matter whether top-p comes before it, as in llama.cpp, or after.
        TOP_P: {"top_p": 0.8},
    }


def judge_sampler(server: Transcript, report: Report) -> None:
    answers = {name: found for name in probes(0) if (found := server.answered(name))}
    report.not_exercised += [f"the sampler's probe {name}" for name in probes(0) if name not in answers]
    steps = {name: steps_of(each) for name, each in answers.items()}
    if not any(steps.values()):
        return
    asked = {name: each[0] for name, each in answers.items()}
    kept = {name: each.listed for name, each in steps.items()}
    for probe, name, cut in ((TOP_K, "top_k", _top_k), (TOP_P, "top_p", _top_p)):
        if probe in steps:
            value = asked[probe].body[name]
            kept[probe], strays = cut(steps[probe], value)
            if report.alarm(f"beyond {name}", test := mean_test(strays, steps[probe].tolerance.strays)):
                what = f"does not apply {name}={value}: {test.estimate:.1%} of its tokens lie beyond it"
                report.differs(name, what, asked[probe])
            test = _lower_half(steps[probe], kept[probe], asked[probe].body["temperature"])
            if report.alarm(f"the lower half within {name}", test):
                what = f"gives the less likely half of {name}={value} {test.estimate:.2f} times its odds"
                report.differs(name, what, asked[probe])

    # An ignored temperature errs one way when cool and the other when hot, so those are also tested alone.
    for names in (list(steps), *([name] for name in (COOL, TOP_K) if name in steps)):
        temperatures = [asked[name].body["temperature"] for name in names]
        test = _temperature([(steps[name], kept[name]) for name in names], temperatures)
        label = "temperature" if len(names) > 1 else f"temperature {temperatures[0]}"
        if report.alarm(label, test):
            what = f"samples at {test.estimate:.2f} times the {label} that is asked for"
            report.differs("temperature", what, asked[COOL if COOL in names else names[0]])

    if plain := steps.get(PLAIN):
        for name, tokens, event in (
            ("hidden_cut", "unlikely tokens", plain.unlikely()),
            ("hidden_cut", "tokens below its top logprobs", plain.unlisted()),
            ("hidden_penalty", "repeated tokens", plain.among(plain.repeated)),
        ):
            if report.alarm(tokens, test := odds_test(*event, plain.tolerance.log_odds)):
                what = f"gives {tokens} {test.estimate:.2f} times their odds, with every cut and penalty off"
                report.differs(name, what, asked[PLAIN])


def judge_seeds(server: Transcript, baseline: Transcript | None, logged: bool, report: Report) -> None:
    """`logged` says whether the run's own requests have seeds."""
    repeated = repeats(server)
    if repeated is False and (logged or (baseline and repeats(baseline))):
        needs = "the run's requests have seeds" if logged else "the baseline's does"
        what = f"does not repeat an answer from the same seed, and {needs}"
        report.differs("seed", what, server.find(SEED, attempt=1))
    elif not repeated:
        report.not_exercised.append("seeds")


def repeats(server: Transcript) -> bool | None:
    """Whether any request gave the same answer twice from one seed. None if no pair can tell."""
    replies = [each.reply for each in server.exchanges if each.probe == SEED]
    same = [
        (first.content, first.reasoning) == (second.content, second.reasoning)
        for first, second in zip(replies[::2], replies[1::2], strict=False)
        if max(first.count, second.count) >= _LEAST_SEEDED_TOKENS
    ]
    return any(same) if same else None


def _top_k(steps: Steps, k: int) -> tuple[Bools, Bools]:
    """The columns that top-k surely keeps, and the steps whose token it should surely have cut."""
    margin = steps.tolerance.margin
    kept = steps.listed & (steps.logprobs > steps.logprobs[:, k : k + 1] + margin)
    return kept, steps.own < steps.logprobs[:, k - 1] - margin


def _top_p(steps: Steps, p: float) -> tuple[Bools, Bools]:
    """Likewise. Top-p keeps a token if the likelier ones hold less than p, and ties may fall either way."""
    logprobs, margin = steps.logprobs, steps.tolerance.mass
    mass = np.exp(logprobs)
    ahead = (mass[:, None, :] * (logprobs[:, None, :] >= logprobs[:, :, None])).sum(2) - mass
    surely_ahead = (mass * (logprobs > steps.own[:, None] + steps.tolerance.margin)).sum(1)
    return steps.listed & (ahead < p - margin), surely_ahead > p + margin


def _choices(steps: Steps, kept: Bools, temperature: float) -> tuple[np.ndarray, np.ndarray]:
    """The asked-for logits and the chosen column, at the steps that chose among several kept tokens.

    Given that the token is one of these, its probability depends neither on a cut nor on the unlisted tail.
    """
    rows = (kept & steps.chosen).any(1) & (kept.sum(1) > 1)
    return np.where(kept, steps.logprobs / temperature, -np.inf)[rows], steps.chosen[rows].argmax(1)


def _temperature(probed: list[tuple[Steps, Bools]], temperatures: list[float]) -> Test:
    """The estimate is the fitted temperature over that asked for."""
    choices = [_choices(*each, asked) for each, asked in zip(probed, temperatures, strict=True)]
    logits, chosen = (np.concatenate(parts) for parts in zip(*choices, strict=True))
    tolerance = max(steps.tolerance.temperature for steps, _ in probed)
    test = tilt_test(logits, np.nan_to_num(logits, neginf=0), chosen, tolerance)
    return test._replace(estimate=1 / max(1 + test.estimate, 0.01))


def _lower_half(steps: Steps, kept: Bools, temperature: float) -> Test:
    """A cut that is too narrow takes the less likely half of the kept tokens first."""
    logits, chosen = _choices(steps, kept, temperature)
    weights = np.exp(logits - logits[:, :1])
    lower = np.arange(logits.shape[1]) >= np.isfinite(logits).sum(1, keepdims=True) / 2
    expected = (weights * lower).sum(1) / weights.sum(1)
    return odds_test(lower[np.arange(len(chosen)), chosen], expected, 2 * steps.tolerance.log_odds)
