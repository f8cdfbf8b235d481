"""Whole runs in which a side is a server or a recording."""

import csv
import json
import shutil
import threading
from datetime import datetime, timedelta

import pytest
from support.served import ENOUGH, chain, differences, gate
from support.stand_in import Dropped, Gateway, Sglang, Vllm
from support.tiny import CHAT_TEMPLATE

from gates.cli import main
from gates.common.errors import InputError
from gates.common.text import MISSING
from gates.engines.server.api import Stream
from gates.engines.server.live import LiveServer
from gates.report.throughput import throughput_section

CHAT = {"prompts__chat": True}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Vllm, Sglang])
@pytest.mark.parametrize(("noise", "verdict"), [(0.01, "promote"), (1.0, "reject")])
def test_two_servers_are_judged_by_their_kl(kind, noise, verdict, serve, served_model):
    sides = serve(kind, logits=chain()), serve(logits=chain(noise))
    result = gate(served_model, *sides, **ENOUGH, gate__release__max_mean_kl=0.01)
    assert (result["verdict"], result["gates"]["release"]["inconclusive"]) == (verdict, False)
    assert (result["control"], result["gates"]["quality"]["top_k"]) == (False, 20)
    assert result["candidate"]["server"]["url"] == sides[1].url


@pytest.mark.slow
def test_a_recording_stands_in_for_either_side(serve, served_model, tmp_path):
    old, new, path = serve(logits=chain()), serve(logits=chain(1.0)), tmp_path / "new.json"
    few = ENOUGH | CHAT | {"generation__max_new_tokens": 5}
    new.tokenizer.chat_template = CHAT_TEMPLATE.replace("assistant", "bot")
    live = gate(served_model, old, new, **few, policy__server__record=str(path))
    new.stop()
    replayed = gate(served_model, old, path, **few)
    for check in ("tokens", "batch", "artifact", "release"):
        assert replayed["gates"][check] == live["gates"][check]
    assert differences(replayed) == ["chat_template"]
    assert replayed["candidate"]["server"]["recording"] == str(path)
    assert gate(served_model, path, old, **few)["gates"]["quality"]["mean_kl"] > 0.01


@pytest.mark.slow
def test_a_fault_of_decode_alone_shows_against_a_recording(serve, served_model, tmp_path):
    old, path = serve(logits=chain()), tmp_path / "old.json"
    few = ENOUGH | {"generation__max_new_tokens": 5}
    gate(served_model, old, old, **few, baseline__server__record=str(path))
    broken = serve(logits=chain(9.0), logprobs=old.logprobs)
    assert gate(served_model, path, broken, **few)["gates"]["quality"]["mean_kl"] > 0.1
    assert gate(served_model, path, old, **few)["gates"]["quality"]["mean_kl"] < 1e-6


@pytest.mark.slow
def test_a_margin_is_that_of_decode_where_prefill_prefers_another_token(serve, served_model):
    new = serve(logits=chain(3.0))
    old = serve(logits=chain(), logprobs=new.logprobs)
    result = gate(served_model, old, new, **ENOUGH | {"generation__max_new_tokens": 5})
    flip = result["gates"]["tokens"]["first_divergence"]
    prompt = result["prompts"][flip["prompt"]]
    logits = chain()([*prompt["prompt_tokens"], *prompt["baseline_tokens"][: flip["step"]]])[-1]
    expected = logits[flip["baseline_token"]] - logits[flip["candidate_token"]]
    assert flip["margin"] == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.slow
def test_a_server_is_held_against_the_weights(serve, served_model):
    one = {"model__engine": "transformers", "gate__measure_quality": True}
    result = gate(served_model, None, serve(), **one, **CHAT)
    assert (result["verdict"], differences(result)) == ("promote", [])
    assert result["gates"]["quality"]["mean_kl"] < 1e-6
    result = gate(served_model, None, serve(logits=chain()), **one)
    assert (result["verdict"], result["gates"]["tokens"]["passed"]) == ("reject", False)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 3])
def test_tokens_that_depend_on_the_load_reject_only_where_invariance_is_asked_for(
    batch_size, serve, served_model
):
    def fickle():
        """It answers otherwise once it has seen a prompt."""
        server, seen, lock = serve(logits=chain()), set(), threading.Lock()

        def before(path, body):
            with lock:
                if path == "/v1/completions" and body["max_tokens"] > 1:
                    server.logits = chain(9.0 * (tuple(body["prompt"]) in seen))
                    seen.add(tuple(body["prompt"]))

        server.before = before
        return server

    steady = serve(logits=chain())
    result = gate(
        served_model, steady, fickle(), generation__batch_size=batch_size, gate__batch_invariant=True
    )
    batch = result["gates"]["batch"]
    assert (result["verdict"], result["gates"]["tokens"]["passed"]) == ("reject", True)
    assert (batch["baseline"]["differing"], batch["candidate"]["differing"]) == (0, 3)
    batch = gate(served_model, steady, fickle(), gate__name="release")["gates"]["batch"]
    assert (batch["passed"], batch["candidate"]["differing"]) == (True, 3)


def other_template(server):
    server.tokenizer.chat_template = "Be nice. " + CHAT_TEMPLATE


def no_start_token(server):
    server.tokenizer.add_bos_token = False


def biased(server):
    decode = server.decode
    server.decode = lambda prompt, count, sampling: decode(
        prompt, count, sampling | {"repetition_penalty": 0.1}
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (other_template, "chat_template"),
        (no_start_token, "start_token"),
        (biased, "sampling"),
        (lambda server: setattr(server, "context", 2048), "context"),
        (lambda server: setattr(server, "ends", range(301)), "added_end_token"),
    ],
)
def test_what_a_server_does_otherwise_is_named(change, name, serve, served_model):
    change(server := serve())
    result = gate(served_model, serve(), server)
    assert (result["verdict"], differences(result)) == ("reject", [name])


@pytest.mark.slow
def test_a_server_of_another_size_is_named_as_another_model(serve, served_model, tmp_path):
    folder = shutil.copytree(served_model, tmp_path / "Tiny-1.5B-Instruct")
    for name, found in (
        ("org/Tiny-7B-Instruct", ["model"]),
        ("org/tiny-1_5b-4bit-W8A8-1M", []),
        ("prod", []),
    ):
        assert differences(gate(folder, serve(), serve(name=name))) == found


@pytest.mark.slow
def test_a_template_may_print_the_date(serve, served_model, tmp_path):
    folder = shutil.copytree(served_model, tmp_path / "dated")
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE)
    today, stale = serve(folder=folder), serve(folder=folder)
    assert gate(folder, today, today, **CHAT)["verdict"] == "promote"
    stale.tokenizer.chat_template = f"{datetime.now() - timedelta(40):%d %b %Y}" + CHAT_TEMPLATE
    assert differences(gate(folder, today, stale, **CHAT)) == ["chat_template"]


@pytest.mark.slow
def test_what_cannot_be_asked_is_unchecked(serve, served_model):
    result = gate(served_model, serve(), serve(Gateway))
    assert (result["verdict"], differences(result)) == ("reject", ["unchecked_server_tokenizer"])


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "verdict"), [(1.9, "promote"), (2.1, "reject")])
def test_speeds_are_tokens_over_time(limit, verdict, serve, served_model, monkeypatch):
    slow, fast = serve(Sglang, logits=chain()), serve(logits=chain())
    stream = LiveServer.stream

    def clocked(self, prompts, count):
        """The first token after 0.1 s, and the others 20 or 10 ms apart."""
        pace = 0.02 if self.server["url"] == slow.url else 0.01
        streams = stream(self, prompts, count)
        return [Stream([0.1 + pace * n for n in range(each.tokens)], each.tokens) for each in streams]

    monkeypatch.setattr(LiveServer, "stream", clocked)
    timed = {"gate__throughput__enabled": True, "gate__throughput__min_speedup": limit}
    result = gate(served_model, slow, fast, **timed, generation__batch_size=3)
    assert result["verdict"] == verdict
    rows = {(t["side"], t["phase"], t["batch"]): t for t in result["gates"]["throughput"]["timings"]}
    for batch in (1, 3):
        figures = [
            rows[side, phase, batch][key]
            for side, phase in (("baseline", "prefill"), ("baseline", "decode"), ("candidate", "decode"))
            for key in ("tokens_per_second", "latency_seconds")
        ]
        assert figures == pytest.approx([640 * batch, 0.1, 50 * batch, 0.02, 100 * batch, 0.01])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_speculation_is_timed_on_answers_to_whole_prompts_with_its_acceptance(kind, serve, served_model):
    plain, drafting = serve(logits=chain()), serve(kind, logits=chain(), drafts=(8, 2))
    timed = {"gate__throughput__enabled": True, "gate__throughput__repeats": 1, "generation__batch_size": 2}
    result = gate(served_model, plain, drafting, **timed)
    check = result["gates"]["throughput"]
    drafted = [(t["side"], t["phase"], t["acceptance"]) for t in check["timings"] if "acceptance" in t]
    assert drafted == [("candidate", "decode", 0.25)] * 2
    (table,) = throughput_section(result, brief=True).blocks
    assert ["drafted tokens accepted, 1 at once", MISSING, "25%", ""] in table.rows
    ends = {tuple(each["prompt_tokens"][-3:]) for each in result["prompts"]}
    streamed = [body for _, body, _ in plain.requests if body and body.get("stream")]
    assert {(tuple(body["prompt"][-3:]) in ends, body["max_tokens"]) for body in streamed} == {(True, 65)}


@pytest.mark.slow
def test_an_answer_that_is_held_back_is_not_fast(serve, served_model, monkeypatch):
    steady, held = serve(logits=chain()), serve(logits=chain())

    def clocked(self, prompts, count):
        seconds = [0.32, 0.32001] if self.server["url"] == held.url else [0.1, 0.26]
        return [Stream(seconds, count)] * len(prompts)

    monkeypatch.setattr(LiveServer, "stream", clocked)
    check = gate(served_model, steady, held, gate__throughput__enabled=True)["gates"]["throughput"]
    assert check["speedup"] == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize("limit", ["min_speedup", "max_memory_gib"])
def test_a_limit_that_cannot_be_measured_is_refused_before_any_request(limit, serve, served_model):
    server = serve()
    with pytest.raises(InputError, match=limit):
        gate(
            served_model, None, server, gate__throughput__enabled=True, **{f"gate__throughput__{limit}": 1.0}
        )
    assert server.requests == []


@pytest.mark.slow
def test_a_sweep_and_a_merge_tell_each_fate_and_keep_no_secret(
    serve, served_model, tmp_path, monkeypatch, capsys
):
    def dying(path, body):
        if path == "/v1/completions" and body["max_tokens"] > 1:
            raise Dropped

    monkeypatch.setenv("PLANTED_KEY", "planted-key")
    baseline = serve(key="Basic bWU6cGxhbnRlZC1wYXNzd29yZA==", logits=chain())
    changes = [{}, {"logits": chain(9.0)}, {"key": "another"}, {"before": dying}]
    servers = [serve(**{"key": "Bearer planted-key", "logits": chain()} | each) for each in changes]
    sweep = tmp_path / "sweep"
    arguments = [
        f"model.path={served_model}",
        "baseline.server.url=" + baseline.url.replace("//", "//me:planted-password@"),
        "policy.server.url=" + ",".join(each.url for each in servers),
        *("policy.server.api_key_env=PLANTED_KEY", "policy.server.retries=0", "prompts.limit=2"),
        *("generation.max_new_tokens=4", "generation.batch_size=2", f"hydra.sweep.dir={sweep}"),
        *("gate.chat.answers=2", "gate.chat.answer_tokens=8"),
    ]
    assert main(["-m", *arguments]) == 3
    with (sweep / "summary.csv").open(encoding="utf-8-sig") as file:
        assert [row["exit_code"] for row in csv.DictReader(file)] == ["0", "1", "2", "3"]
    assert "traceback" not in json.loads((sweep / "3/result.json").read_text())["error"]
    for report in ("report.html", "summary.md"):
        assert "ms to the first token" in (sweep / "0" / report).read_text()
    assert f"{servers[0].url} (vllm 0.26.0) against" in (sweep / "0/report.html").read_text()
    assert "latency_seconds" in (sweep / "0/throughput.csv").read_text()
    assert main(["merge", str(sweep / "0"), str(sweep / "1"), "--output", str(tmp_path / "merged")]) == 1
    written = [path.read_text(errors="replace") for path in tmp_path.rglob("*") if path.is_file()]
    assert not [text for text in (*written, *capsys.readouterr()) if "planted-" in text]
