"""A server's paths and its steps without evidence, each fault beside its healthy twin."""

import json

import pytest
import torch
from support.served import ENOUGH, chain, differences, gate
from support.stand_in import Sglang, Vllm

from gates.common.hashing import digest

FEW = {"generation__max_new_tokens": 12}


def two_ways(gap):
    """Logits that give two tokens nearly all the probability. The first leads by `gap`."""
    table = torch.zeros(301, 301)
    table[range(301), torch.arange(301) % 100 + 10], table[range(301), torch.arange(301) % 100 + 150] = (
        20,
        20 - gap,
    )
    return lambda tokens: table[list(tokens)]


def failed(result):
    return [each["name"] for each in result["gates"]["paths"]["paths"] if not each["passed"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"), [(Vllm, FEW), (Sglang, FEW), (Vllm, ENOUGH)], ids=["strict", "sglang", "release"]
)
@pytest.mark.parametrize(("noise", "paths"), [(0.01, []), (3.0, ["from_cache"])])
def test_a_wrong_answer_from_the_prefix_cache_rejects(kind, settings, noise, paths, serve, served_model):
    candidate = serve(kind, logits=chain(), cached_logits=chain(noise))
    result = gate(served_model, serve(logits=chain()), candidate, **settings)
    assert (result["verdict"], failed(result)) == ("reject" if paths else "promote", paths)
    assert ("from the prefix cache" in result["summary"]) == bool(paths)
    assert result["gates"]["paths"]["cached_tokens"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "paths"), [(0.01, []), (3.0, ["under_load"])])
def test_a_fault_that_needs_more_requests_than_the_runs_batch_rejects(noise, paths, serve, served_model):
    candidate = serve(logits=chain(), crowded_logits=chain(noise), crowd=24)
    result = gate(served_model, serve(logits=chain()), candidate, **FEW)
    assert (result["verdict"], failed(result)) == ("reject" if paths else "promote", paths)


def on_second_sight(server, logits):
    """Its completions get other logits for a prompt that it has answered before. Its scoring stays sound."""
    decode, seen = server.decode, set()

    def fickle(prompt, count, sampling):
        again = count > 1 and tuple(prompt) in seen
        seen.update([tuple(prompt)] * (count > 1))
        return decode(prompt, count, sampling | {"logits": logits} if again else sampling)

    server.decode = fickle
    return server


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "verdict"), [(0.05, "promote"), (3.0, "reject")])
def test_garbage_in_the_pass_alone_rejects_a_release(noise, verdict, serve, served_model):
    candidate = on_second_sight(serve(logits=chain()), chain(noise))
    result = gate(served_model, serve(logits=chain()), candidate, **ENOUGH)
    assert (result["verdict"], result["gates"]["release"]["passed"]) == (verdict, True)
    assert ("alone" in failed(result)) == (verdict == "reject")


@pytest.mark.slow
def test_nan_in_a_later_pass_rejects_a_release(serve, served_model):
    candidate, seen = serve(logits=chain()), set()

    def after(path, body, answer):
        if path == "/v1/completions" and body["max_tokens"] > 1:
            if tuple(body["prompt"]) in seen:
                rows = answer["choices"][0]["logprobs"]["top_logprobs"]
                rows[-1] = dict.fromkeys(rows[-1])
            seen.add(tuple(body["prompt"]))
        return answer

    candidate.after = after
    result = gate(served_model, serve(logits=chain()), candidate, **ENOUGH)
    assert (result["verdict"], result["gates"]["release"]["passed"]) == ("reject", True)
    assert "not finite" in result["summary"]
    reverse = gate(served_model, candidate, serve(logits=chain()), **ENOUGH | {"prompts__texts": list("abc")})
    assert not reverse["gates"]["batch"]["passed"]


@pytest.mark.slow
@pytest.mark.parametrize(("invariant", "verdict"), [(False, "promote"), (True, "reject")])
def test_twins_that_vary_with_load_pass_strict_unless_invariance_is_asked_for(
    invariant, verdict, serve, served_model
):
    twins = [on_second_sight(serve(logits=two_ways(0.01)), two_ways(-0.01)) for _ in range(2)]
    settings = FEW | {"gate__batch_invariant": invariant}
    result = gate(served_model, *twins, **settings)
    assert result["gates"]["batch"]["candidate"]["differing"] > 0
    assert (result["verdict"], result["gates"]["tokens"]["passed"]) == (verdict, True)


@pytest.mark.slow
def test_strict_takes_its_tokens_from_requests_sent_alone(serve, served_model):
    baseline = serve(logits=chain(), crowded_logits=chain(9.0), crowd=2, patience=0.05)
    result = gate(served_model, baseline, serve(logits=chain()), **FEW)
    assert result["gates"]["batch"]["baseline"]["differing"] > 0
    assert result["verdict"] == "promote"


def noisy_prefill(serve, prefill, decode=0.005):
    return serve(logits=two_ways(decode), logprobs=lambda tokens: two_ways(prefill)(tokens).log_softmax(1))


@pytest.mark.slow
@pytest.mark.parametrize(("decode", "verdict"), [(-0.005, "promote"), (-0.3, "reject")])
def test_a_baselines_distance_from_its_own_scoring_is_allowed_for(decode, verdict, serve, served_model):
    sides = noisy_prefill(serve, 0.4), noisy_prefill(serve, 0.4, decode)
    result = gate(served_model, *sides, **ENOUGH, gate__release__max_mean_kl=0.01)
    release, (a, b) = result["gates"]["release"], (torch.tensor([0, gap]).softmax(0) for gap in (0.4, 0.005))
    assert release["interval"][0] > release["max_mean_kl"]
    assert release["baseline_noise"] == pytest.approx((a * (a / b).log()).sum().item(), rel=1e-3)
    assert result["verdict"] == verdict


def test_nothing_is_allowed_for_where_the_baseline_did_not_score(serve, served_model):
    sides = noisy_prefill(serve, 0.9, 0.5), noisy_prefill(serve, 0.9, 0.1)  # their tokens are the same
    result = gate(served_model, *sides, **ENOUGH, gate__release__max_mean_kl=0.01)
    assert (result["verdict"], result["gates"]["release"]["baseline_noise"]) == ("reject", 0)


@pytest.mark.slow
def test_a_broken_baseline_excuses_nothing(serve, served_model):
    result = gate(served_model, noisy_prefill(serve, 3.0), noisy_prefill(serve, 3.0, -0.005), **ENOUGH)
    assert (result["verdict"], result["gates"]["release"]["inconclusive"]) == ("reject", False)
    assert any("its own scoring" in note for note in result["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [False, True])
def test_a_token_that_comes_without_logprobs_is_still_judged(wrong, serve, served_model):
    candidate = serve(logits=chain())

    def after(path, body, answer):
        if path == "/v1/completions" and body["max_tokens"] > 1:
            logprobs = answer["choices"][0]["logprobs"]
            logprobs["top_logprobs"][-1] = None
            if wrong:
                before = int(logprobs["tokens"][-2].removeprefix("token_id:"))
                logprobs["tokens"][-1] = f"token_id:{int(chain()([before])[0].argmin())}"
        return answer

    candidate.after = after
    result = gate(served_model, serve(logits=chain()), candidate, **ENOUGH)
    assert (result["verdict"], differences(result)) == (
        ("reject", ["sampling"]) if wrong else ("promote", [])
    )


@pytest.mark.slow
def test_steps_for_which_no_logprobs_can_be_had_stop_a_promotion(serve, served_model):
    candidate, asked = serve(logits=chain()), set()

    def after(path, body, answer):
        if path == "/v1/completions" and (body["max_tokens"] > 1 or tuple(body["prompt"]) in asked):
            logprobs = answer["choices"][0]["logprobs"]
            ids = [int(name.removeprefix("token_id:")) for name in logprobs["tokens"]]
            asked.add((*body["prompt"], *ids[:-1]))
            logprobs["top_logprobs"][-1] = None
        return answer

    candidate.after = after
    result = gate(served_model, serve(logits=chain()), candidate, **ENOUGH)
    assert (result["verdict"], differences(result)) == ("reject", ["missing_logprobs"])


@pytest.fixture(scope="module")
def recording(served_model, tmp_path_factory):
    path, server = tmp_path_factory.mktemp("recorded") / "recording.json", Vllm(served_model, logits=chain())
    gate(served_model, server, server, **ENOUGH, baseline__server__record=str(path))
    server.stop()
    return path


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "verdict"), [(0.05, "promote"), (0.7, "reject")])
def test_a_fault_in_decode_weighs_the_same_against_a_recording(
    noise, verdict, recording, serve, served_model
):
    candidate = serve(logits=chain(noise), logprobs=lambda tokens: chain()(tokens).log_softmax(1))
    live, recorded = (
        gate(served_model, each, candidate, **ENOUGH) for each in (serve(logits=chain()), recording)
    )
    assert (live["verdict"], recorded["verdict"]) == (verdict, verdict)
    assert recorded["gates"]["release"]["mean_kl"] == pytest.approx(
        live["gates"]["release"]["mean_kl"], rel=0.35
    )


@pytest.mark.slow
def test_the_cache_is_judged_against_a_recording(recording, serve, served_model):
    result = gate(served_model, recording, serve(logits=chain(), cached_logits=chain(3.0)), **ENOUGH)
    assert (result["verdict"], failed(result)) == ("reject", ["from_cache"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["strict", "release"])
def test_a_recording_keeps_its_paths(name, recording, serve, served_model, tmp_path):
    settings, broken = ENOUGH | {"gate__name": name}, tmp_path / "broken.json"
    stale = serve(logits=chain(), cached_logits=chain(3.0))
    gate(served_model, serve(logits=chain()), stale, **ENOUGH, policy__server__record=str(broken))
    assert gate(served_model, serve(logits=chain()), recording, **settings)["verdict"] == "promote"
    assert failed(gate(served_model, serve(logits=chain()), broken, **settings)) == ["from_cache"]


@pytest.mark.slow
def test_a_recording_without_paths_stops_a_promotion_until_that_is_allowed(
    recording, serve, served_model, tmp_path
):
    stored = json.loads(recording.read_text())
    del stored["content"]["paths"]
    recording = tmp_path / "old.json"
    recording.write_text(json.dumps(stored | {"version": 1, "checksum": digest(stored["content"])}))
    result = gate(served_model, serve(logits=chain()), recording, **ENOUGH)
    assert result["verdict"] == "reject"
    assert "gate.allow=[unrecorded_paths]" in result["summary"]
    allowed = gate(served_model, serve(logits=chain()), recording, **ENOUGH, gate__allow=["unrecorded_paths"])
    assert allowed["verdict"] == "promote"
