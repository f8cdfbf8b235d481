"""A server that is wrong, busy, slow or broken never counts as one that agrees."""

import base64
import itertools
import json
import threading

import pytest
from support.stand_in import Dropped, Gateway, Refusal, Sglang
from support.tiny import edit_json, write_checkpoint

from gates.common.errors import InputError, ServerError
from gates.engines.protocols import ABSENT
from gates.engines.server import client
from gates.settings.generation import GenerationSettings

PROMPTS, FOUR = [[1, 40, 41], [1, 50]], GenerationSettings(max_new_tokens=4, batch_size=2)
KEY = "sk-planted-0123456789"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The client's pauses are listed, and not waited."""
    waited = []
    monkeypatch.setattr(client, "sleep", waited.append)
    return waited


def raising(*errors):
    """One for each request, in turn, and then none."""
    rest = itertools.chain(*errors)

    def before(path, body):
        if error := next(rest, None):
            raise error

    return before


def generate(remote, prompts=PROMPTS):
    return remote.generate(prompts, FOUR, {2})


def test_it_backs_off_from_a_busy_server_and_a_dropped_connection(serve, connect, pauses):
    server = serve()
    remote = connect(server.url)
    healthy = generate(remote, PROMPTS[:1])
    server.before = raising(
        [Refusal(429), Refusal(503), Dropped(), Refusal(429, headers={"Retry-After": "9"})]
    )
    assert generate(remote, PROMPTS[:1]) == healthy
    assert pauses[0] < pauses[1] < pauses[2] < pauses[3] == 9


@pytest.mark.parametrize(
    ("error", "requests", "words"),
    [
        (Refusal(503), 3, "keeps answering HTTP 503"),
        (Dropped(), 3, "may have died"),
        (Refusal(500, "engine dead"), 1, r'HTTP 500 .*\("engine dead"\)'),
    ],
)
def test_retries_are_bounded(error, requests, words, serve, connect):
    server = serve()
    remote = connect(server.url, retries=2)
    server.before, server.requests = raising(itertools.repeat(error)), []
    with pytest.raises(ServerError, match=words):
        generate(remote, PROMPTS[:1])
    assert len(server.requests) == requests


def test_it_waits_for_a_server_that_is_loading_but_not_for_ever(serve, connect):
    assert generate(connect(serve(before=raising([Refusal(503)] * 20)).url, retries=0))
    with pytest.raises(ServerError, match="still not ready"):
        connect(serve(before=raising(itertools.repeat(Refusal(503)))).url, load_seconds=0)


def test_a_server_that_stalls_is_a_fault(serve, connect):
    done = threading.Event()
    server = serve(before=lambda path, body: done.wait(60))
    with pytest.raises(ServerError, match=r"within 0\.2 s"):
        connect(server.url, timeout_seconds=0.2)
    done.set()


def test_wrong_addresses_and_names_are_bad_input(serve, connect):
    server = serve(context=6)
    with pytest.raises(InputError, match="HTTP 404 at /v1/models"):
        connect(server.url + "/elsewhere")
    with pytest.raises(InputError, match=r"no model 'other'.*: tiny"):
        connect(server.url, model="other")
    with pytest.raises(InputError, match="If it is no model server"):
        connect(serve(after=lambda *_: b"<html>").url)
    with pytest.raises(InputError, match=r"HTTP 404 at /generate.*server\.kind"):
        connect(server.url, kind="sglang")
    with pytest.raises(InputError, match="3 tokens, and with 4 new ones that is past the context of 6"):
        generate(connect(server.url))
    for url in (server.url.removeprefix("http://"), server.url + "?key=1", "http://"):
        with pytest.raises(InputError, match="is not an address"):
            connect(url)
    gone = serve()
    gone.stop()
    with pytest.raises(InputError, match="No server answers"):
        connect(gone.url, connect_seconds=0)


def test_the_key_goes_only_to_its_server_and_into_no_message(serve, connect, monkeypatch):
    server, elsewhere = serve(key=f"Bearer {KEY}"), serve()
    monkeypatch.setenv("HTTP_PROXY", elsewhere.url)
    monkeypatch.setenv("NO_PROXY", "")
    with pytest.raises(InputError, match="is not set"):
        connect(server.url, api_key_env="PLANTED_KEY")
    with pytest.raises(InputError, match=r"HTTP 401.*api_key_env"):
        connect(server.url)
    monkeypatch.setenv("PLANTED_KEY", KEY + "x")
    with pytest.raises(InputError, match=r"Bearer \*\*\* is not the key"):
        connect(server.url, api_key_env="PLANTED_KEY")
    monkeypatch.setenv("PLANTED_KEY", KEY)
    remote = connect(server.url, api_key_env="PLANTED_KEY")
    server.before = raising([Refusal(307, headers={"Location": elsewhere.url + "/v1/completions"})])
    with pytest.raises(InputError, match="Redirects are not followed"):
        generate(remote)
    assert elsewhere.requests == []


@pytest.mark.parametrize("typed", ["p@ss/w#rd", "p%40ss%2Fw%23rd"])
def test_a_password_in_the_url_is_sent_and_not_kept(typed, serve, connect):
    server = serve(key="Basic " + base64.b64encode(b"me:p@ss/w#rd").decode())
    assert connect(server.url.replace("//", f"//me:{typed}@")).server["url"] == server.url


def test_what_it_says_is_bounded_and_harmless(serve, connect, monkeypatch):
    server = serve(name="\x1b[2J" + "x" * 10_000)
    remote = connect(server.url)
    assert remote.server["model"].startswith("\\x1b[2Jx")
    assert len(json.dumps(remote.server)) < 1500
    monkeypatch.setattr(client, "MAX_BYTES", 1 << 20)
    server.after = lambda *_: b" " * (2 << 20)
    with pytest.raises(ServerError, match="more than 1 MiB"):
        generate(remote)


def editing(edit):
    """`edit(answer, logprobs)` changes a completion in place, or gives bytes to send for it."""

    def after(path, body, answer):
        if path != "/v1/completions":
            return answer
        edited = edit(answer, answer["choices"][0]["logprobs"])
        return edited if isinstance(edited, bytes) else answer

    return after


def shorten(answer, logprobs):
    answer["usage"]["completion_tokens"] -= 1
    for each in logprobs.values():
        each.pop()


def as_logits(answer, logprobs):
    logprobs["top_logprobs"] = [{key: p + 5 for key, p in top.items()} for top in logprobs["top_logprobs"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "error", "words"),
    [
        (shorten, ServerError, "3 tokens where 4 were asked for"),
        (lambda a, _: json.dumps(a).encode()[:-9], ServerError, "malformed"),
        (lambda a, _: a.update(choices=[]), ServerError, "malformed"),
        (lambda a, _: a["choices"][0].update(finish_reason="abort"), ServerError, r"gave up .*\(abort\)"),
        (lambda a, _: a["choices"][0].update(logprobs=None), ServerError, "for 0 of its 4 tokens"),
        (lambda _, p: p["top_logprobs"].pop(), ServerError, "for 3 of its 4 tokens"),
        (lambda _, p: p["top_logprobs"][0].update({"token_id:7": "-1"}), ServerError, "malformed"),
        (as_logits, ServerError, "more than 1"),
        (lambda a, _: a["usage"].update(prompt_tokens=1), InputError, "read 1 tokens of a prompt"),
        (lambda _, p: p["top_logprobs"][0].update({"token_id:301": -9.0}), InputError, "another model"),
    ],
)
def test_a_broken_answer_ends_the_run(edit, error, words, serve, connect):
    server = serve()
    remote = connect(server.url)
    server.after = editing(edit)
    with pytest.raises(error, match=words):
        generate(remote)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (as_logits, "no logprobs"),
        (lambda _, p: p.update(top_logprobs=[{}]), "no top logprobs"),
        (lambda _, p: p.update(tokens=["word"]), "by their text"),
    ],
)
def test_a_field_that_it_ignores_is_found_out_at_once(edit, words, serve, connect):
    with pytest.raises(InputError, match=words):
        connect(serve(Gateway, after=editing(edit)).url)


def test_an_error_inside_a_stream_is_shown(serve, connect):
    server = serve()
    remote = connect(server.url)
    server.after = lambda *_: ({"error": {"message": "out of \x1b memory"}},)
    with pytest.raises(ServerError, match=r'failed at /v1/completions \("out of \\x1b memory"\)'):
        remote.stream(PROMPTS, 2)


def test_scores_that_are_missing_are_a_fault(serve, connect):
    def forget(path, body, answer):
        answer["meta_info"]["input_top_logprobs"].pop()
        return answer

    for server, after in (
        (serve(), editing(lambda a, _: a["choices"][0].update(prompt_logprobs=None))),
        (serve(Sglang), forget),
    ):
        remote, server.after = connect(server.url), after
        with pytest.raises(ServerError, match="logprobs for"):
            remote.score_top(PROMPTS, [[5, 6], [7]], 2, [])


@pytest.mark.parametrize("nan", [None, float("nan")])
def test_a_nan_ends_a_sequence_as_not_finite(nan, serve, connect):
    server = serve()
    remote = connect(server.url)
    server.after = editing(lambda _, p: p["top_logprobs"][2].update({"token_id:7": nan}))
    assert [(len(each.tokens), each.finite) for each in generate(remote)] == [(2, False)] * 2


def test_a_step_without_logprobs_is_asked_for_again_or_left_empty(serve, connect):
    def blank(step):
        return editing(lambda _, p: p["top_logprobs"][step : step + 1] and p["top_logprobs"][step].clear())

    server = serve()
    remote = connect(server.url)
    healthy = generate(remote)[0].top
    server.after = blank(2)
    assert generate(remote)[0].top.ids.equal(healthy.ids)
    assert "no logprobs at 2 of its steps" in remote.describe().notes[0]
    server.after = blank(0)
    assert generate(remote)[0].top.ids[:, 0].tolist() == [ABSENT, *healthy.ids[1:, 0].tolist()]


def test_a_server_whose_ids_mean_other_text_has_another_model(serve, connect, tmp_path):
    folder = write_checkpoint(tmp_path, num_hidden_layers=1)
    stored = json.loads((folder / "tokenizer.json").read_text())["model"]
    stored["vocab"] |= {"r": stored["vocab"]["v"], "v": stored["vocab"]["r"]}
    edit_json(folder / "tokenizer.json", model=stored)
    with pytest.raises(InputError, match=r"serves another model \(tiny\)"):
        connect(serve(folder=folder).url)


def test_a_recording_is_used_only_whole_and_for_what_it_was_made_of(serve, connect, tmp_path):
    path, server = tmp_path / "new" / "server.json", serve()
    live = connect(server.url, record=str(path))
    generated = generate(live)
    live.finish()
    recording = connect(recording=str(path))
    for before, after in zip(generated, generate(recording), strict=True):
        assert before == after
        assert all(ours.equal(theirs) for ours, theirs in zip(before.top, after.top, strict=True))
    with pytest.raises(InputError, match="other prompts"):
        generate(recording, PROMPTS[::-1])
    with pytest.raises(InputError, match=r"generation\.max_new_tokens=4"):
        recording.generate(PROMPTS, GenerationSettings(3), {2})
    text = path.read_text()
    for damaged, words in (
        (text[:-50], "not a whole recording"),
        (text.replace('"tokens": [', '"tokens": [1'), "not a whole recording"),
        (text.replace('"version": 2,', '"version": 3,'), "has version 3"),
        ("[]", "not a whole recording"),
    ):
        path.write_text(damaged)
        with pytest.raises(InputError, match=words):
            connect(recording=str(path))
    for name, words in ((path, "another kind of file"), (tmp_path, "written"), (path / "x", "written")):
        with pytest.raises(InputError, match=words):
            connect(server.url, record=str(name))
