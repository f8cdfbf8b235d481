"""Faults in a chat's sampler and in its defaults, each beside a healthy server."""

import shutil

import pytest
import torch
from support.stand_in import Sglang, Vllm
from support.stand_in_chat import talking
from support.tiny import edit_json

from gates.chat.statistics import MAX_TESTS

pytestmark = pytest.mark.slow


def estimate(result, name):
    return next(each["estimate"] for each in result["statistics"] if each["name"] == name)


def test_a_healthy_sampler_is_measured_as_asked_within_the_budget_of_tests(serve, check):
    result = check(serve(penalty=1.3), serve(penalty=1.3), answers=8)
    assert result["names"] == []
    assert estimate(result, "temperature") == pytest.approx(1, abs=0.08)
    assert 20 <= len(result["statistics"]) <= MAX_TESTS


@pytest.mark.parametrize("scale", [0.85, 1.15])
def test_an_error_of_15_percent_in_temperature_is_caught(scale, serve, check):
    result = check(
        serve(sampling_of=lambda body: body | {"temperature": scale * body["temperature"]}), answers=16
    )
    assert "temperature" in result["names"]
    assert estimate(result, "temperature") == pytest.approx(scale, abs=0.06)


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        (lambda body: {"temperature": 0}, "temperature"),
        (lambda body: {"temperature": 1 if body["temperature"] else 0}, "temperature"),
        (lambda body: {"top_k": -1}, "top_k"),
        (lambda body: {"top_k": 6} if body.get("top_k") == 12 else {}, "top_k"),
        (lambda body: {"top_p": 1}, "top_p"),
        (lambda body: {"top_p": 0.5} if body.get("top_p", 1) < 1 else {}, "top_p"),
        (lambda body: {"min_p": 0.05}, "hidden_cut"),
        (lambda body: {"top_k": 20} if body.get("top_k", -1) < 0 else {}, "hidden_cut"),
        (lambda body: {"repetition_penalty": 1.3}, "hidden_penalty"),
    ],
)
def test_a_sampler_that_does_otherwise_than_asked_is_named(fault, name, serve, check):
    assert name in check(serve(sampling_of=lambda body: body | fault(body)), answers=6)["names"]


@pytest.mark.parametrize(("kind", "changes"), [(Sglang, {}), (Vllm, {"processed_logprobs": True})])
def test_without_raw_logprobs_the_tokens_are_scored_again(kind, changes, serve, check, talker):
    """The second pass is as far from the first as in an FP8 server: a KL of about 0.02."""
    server = serve(kind, **changes, logprobs=lambda tokens: talking(talker, 0.22)(tokens).log_softmax(1))
    assert check(server, answers=6)["names"] == []
    server.sampling_of = lambda body: body | {"temperature": 1.6 * body["temperature"]}
    assert "temperature" in check(server, answers=6)["names"]


def test_speculative_steps_without_logprobs_are_scored_again(serve, check):
    def after(path, body, answer):
        if "chat" in path and body.get("logprobs"):
            for entry in answer["choices"][0]["logprobs"]["content"][1:]:
                entry.update(logprob=0.0, top_logprobs=[])
        return answer

    assert check(serve(after=after), serve())["names"] == []
    greedy = serve(after=after, sampling_of=lambda body: body | {"temperature": 0})
    assert "temperature" in check(greedy)["names"]


def test_a_scrambled_tail_shows_in_the_baselines_scores_and_rounding_does_not(serve, check, talker):
    table = talking(talker)(range(301)).clone()
    for row in table:  # the same top 20 and the same mass below it, on other tokens
        tail = row.argsort(descending=True)[20:]
        row[tail] = row[tail.flip(0)]
    assert check(serve(logits=lambda tokens: table[list(tokens)]), serve(), answers=4)["names"] == ["tail"]
    assert check(serve(logits=talking(talker, 0.22)), serve(), answers=4)["names"] == []
    assert torch.equal(table.topk(20).indices, talking(talker)(range(301)).topk(20).indices)


@pytest.mark.parametrize("defaults", [{"temperature": 1.8}, {"top_p": 0.7}])
def test_defaults_must_be_the_baselines_or_the_models(defaults, serve, check, talker, tmp_path):
    server = serve(chat_defaults=defaults)
    assert check(server, serve(), answers=4)["names"] == ["sampling_defaults"]
    assert check(server, answers=4)["names"] == ["sampling_defaults"]
    assert check(server, server, answers=4)["names"] == []
    own = shutil.copytree(talker, tmp_path / "own")
    edit_json(own / "generation_config.json", **defaults)
    assert check(server, folder=own, answers=4)["names"] == []


def test_the_stock_settings_are_no_fault_where_the_model_has_its_own(serve, check, talker, tmp_path):
    own = shutil.copytree(talker, tmp_path / "own")
    edit_json(own / "generation_config.json", temperature=0.4, repetition_penalty=1.5)
    assert check(serve(), folder=own, answers=4)["names"] == []
    assert check(serve(penalty=1.5), folder=own)["names"] == []


def test_defaults_that_a_server_tells_are_named_however_mild(serve, check):
    told = serve(scale_out=True, chat_defaults={"temperature": 1.02}, penalty=1.001)
    for baseline in (None, serve(scale_out=True)):
        penalties, sampling = check(told, baseline)["differences"]
        assert "repetition_penalty=1.001" in penalties["summary"]
        assert (sampling["name"], "temperature=1.02" in sampling["summary"]) == ("sampling_defaults", True)
    assert check(told, told)["names"] == []


def test_a_default_penalty_that_is_not_told_shows_in_greedy_tokens(serve, check):
    assert check(serve(penalty=1.5), serve())["names"] == ["penalties"]
    assert check(serve(), serve(penalty=2.0), answers=4)["names"] == ["penalties"]
    # SGLang's chats have other defaults than its /generate.
    assert check(serve(Sglang, chat_defaults={"repetition_penalty": 2.0}), answers=4)["names"] == [
        "penalties"
    ]
