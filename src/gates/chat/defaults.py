"""Whether a request without sampling fields gets what it gets from the baseline's server.

With no baseline server, the reference is the same server with the expected defaults spelled out: those of
the model's files, or the server's stock settings.
"""

from collections.abc import Mapping
from typing import Any

from gates.chat.records import Report, Transcript
from gates.chat.sampler import PLAIN
from gates.chat.statistics import Test, mean_test, two_sample_test
from gates.chat.steps import RAW, RESCORED, Event, Steps, steps_of
from gates.engines.server import api
from gates.engines.server.client import Body

SAMPLING, PENALTIES, MODEL_PENALTIES = "default sampling", "default penalties", "the model's penalties"
_LLAMA_CPP = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_STOCK: dict[str, list[Body]] = {"llama_cpp": [_LLAMA_CPP], "openai": [{}, _LLAMA_CPP]}
"""By kind of server, the stock settings that are not plain sampling. Any server may be behind a gateway."""


def penalties_of(model_defaults: Mapping[str, Any]) -> Body:
    """The model's own penalties, under vLLM's names and llama.cpp's."""
    found = api.active(model_defaults, api.PENALTIES)
    return found | ({"repeat_penalty": found["repetition_penalty"]} if "repetition_penalty" in found else {})


def sampling_references(server: Transcript, model_defaults: Mapping[str, Any]) -> dict[str, Body]:
    """The probes that spell out each acceptable default, with their changes to plain sampling."""
    told = server.findings.sampling
    choices = _acceptable(server.kind, model_defaults) if told is None else [told]
    return {_listed(each) if each else PLAIN: each for each in choices}


def judge_sampling(
    server: Transcript, baseline: Transcript | None, model_defaults: Mapping[str, Any], report: Report
) -> None:
    told, answers = server.findings.sampling, server.answered(SAMPLING)
    example = next(iter(answers), None)
    if baseline:
        whose, reference = "the baseline's", [steps_of(baseline.answered(SAMPLING))]
        expected = [] if baseline.findings.sampling is None else [baseline.findings.sampling]
    else:
        names = sampling_references(server, model_defaults)
        whose = "the model's files or its stock settings"
        reference = [steps_of(server.answered(name)) for name in names]
        expected = _acceptable(server.kind, model_defaults)
    if told is not None and expected and not _each_among(told, expected):
        what = f"has the defaults {_listed(told)}, unlike {whose} ({_listed(expected[0])})"
        report.differs("sampling_defaults", what, example)
    steps = steps_of(answers)
    if not steps or not any(reference):
        if answers and baseline and baseline.answered(SAMPLING):
            what = "is not compared with the baseline's in its default sampling, for lack of ids or logprobs"
            report.differs("unchecked_chat_ids", what, example)
        else:
            report.not_exercised.append("the default sampling")
        return
    # It needs to match only one reference, so the closest one is reported.
    tests = min(
        (_sampling_tests(steps, each) for each in reference if each),
        key=lambda tests: max(test.score for test in tests.values()),
    )
    for tokens, test in tests.items():
        if report.alarm(f"{tokens}, by default", test):
            direction = "more" if test.estimate > 1 else "fewer"
            what = (
                f"samples otherwise than {whose} where a request names no temperature or cut: it gives "
                f"{direction} {tokens}"
            )
            report.differs("sampling_defaults", what, example)


def judge_penalties(
    server: Transcript, baseline: Transcript | None, model_defaults: Mapping[str, Any], report: Report
) -> None:
    """A default penalty shows as a greedy token that is not the likeliest under the raw logprobs."""
    answers, own = server.answered(PENALTIES), penalties_of(model_defaults)
    steps, example = steps_of(answers), next(iter(answers), None)
    reference = steps_of(baseline.answered(PENALTIES) if baseline else server.answered(MODEL_PENALTIES))
    whose = "the baseline's" if baseline else "the model's files"
    # Under the sampler's own logprobs, a single step is proof.
    most = 1e-6 if steps.tolerance is RAW else steps.tolerance.strays
    passed_over = mean_test(steps.passed_over(steps.tolerance.margin).happened, most)
    penalized = report.alarm("greedy tokens passed over", passed_over) or server.findings.penalized
    expects_some = reference.passed_over(reference.tolerance.margin).happened.any() or (
        baseline.findings.penalized if baseline else bool(own)
    )

    told, before = server.findings.penalties, baseline.findings.penalties if baseline else None
    if told is None:
        told_otherwise = False
    elif before is not None:
        told_otherwise = _canonical(told) != _canonical(before)
    elif baseline:
        told_otherwise = bool(told) and not expects_some
    else:
        told_otherwise = not told.items() <= own.items()
    if told_otherwise:
        what = f"applies {_listed(told or {}, 'no penalty')} by default, unlike {whose}"
        report.differs("penalties", what, example)
    if penalized and not expects_some:
        what = (
            f"applies a penalty by default, unlike {whose}: at temperature 0 it passes over likelier tokens"
        )
        report.differs("penalties", what, example)
    elif steps and reference and expects_some and (baseline or penalized):
        margin = max(steps.tolerance.margin, reference.tolerance.margin)
        test = _compare(steps, reference, steps.passed_over(margin), reference.passed_over(margin))
        if report.alarm("greedy tokens passed over, against the reference", test):
            strength = "stronger" if test.estimate > 1 else "weaker"
            report.differs("penalties", f"applies {strength} penalties by default than {whose}", example)


def _acceptable(kind: str, model_defaults: Mapping[str, Any]) -> list[Body]:
    own = {name: model_defaults[name] for name in api.PLAIN_SAMPLING if model_defaults.get(name) is not None}
    choices = [each | change for each in _STOCK.get(kind, [{}]) for change in (own, {})]
    return [api.active(each, api.PLAIN_SAMPLING) for each in (*choices, own)]


def _each_among(told: Body, choices: list[Body]) -> bool:
    """Whether each setting has the value that it has in one of `choices`."""
    return all(any(each.get(name) == told.get(name) for each in choices) for name in {*told, *choices[0]})


def _sampling_tests(steps: Steps, reference: Steps) -> dict[str, Test]:
    margin = RESCORED.margin
    return {
        "tokens below the likeliest": _compare(
            steps, reference, steps.passed_over(margin), reference.passed_over(margin)
        ),
        "unlikely tokens": _compare(steps, reference, steps.unlikely(), reference.unlikely()),
        "tokens below its top logprobs": _compare(steps, reference, steps.unlisted(), reference.unlisted()),
    }


def _compare(first: Steps, second: Steps, ours: Event, theirs: Event) -> Test:
    tolerance = max(first.tolerance, second.tolerance)
    events, covariates = (ours.happened, theirs.happened), (ours.probability, theirs.probability)
    return two_sample_test(events, covariates, tolerance.log_odds, tolerance.strays)


def _canonical(penalties: Mapping[str, Any]) -> Body:
    return {name.replace("repeat_", "repetition_"): value for name, value in penalties.items()}


def _listed(settings: Mapping[str, Any], nothing: str = "plain sampling") -> str:
    return ", ".join(f"{name}={value:g}" for name, value in sorted(settings.items())) or nothing
