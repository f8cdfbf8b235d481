"""Faults in a chat's text, streams, length, tools and schemas, each beside a healthy server."""

import itertools
import json
import shutil
import subprocess
from functools import partialmethod

import httpx
import pytest
from support.stand_in import Gateway, Refusal, Sglang, Vllm
from support.stand_in_chat import TEMPLATE, talking
from support.tiny import edit_json

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
DAY = {"type": "object", "properties": {"day": {"type": "integer"}}, "required": ["day"]}
TOOLS = {"tools": [{"type": "function", "function": {"name": "tide", "parameters": DAY}}]}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "day", "schema": DAY}}}
THOUGHT = {
    "messages": [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Hi", "reasoning_content": "A greeting."},
        {"role": "user", "content": "Well?"},
    ]
}
LOG = [{"temperature": 0.7, "seed": 3, "stop": ["an", "e"], "max_tokens": 70}, TOOLS, FORMAT, THOUGHT]


def editing(edit):
    """A fault: `edit(message, body)` changes the fields that a server makes of its text."""

    def plant(server):
        healthy = server.message
        server.message = lambda text, prompt, body: (
            (fields := healthy(text, prompt, body)) | edit(fields, body)
        )

    return plant


def setting(**changes):
    return lambda server: vars(server).update(changes)


def refusing(field):
    def before(path, body):
        if path == CHAT and body.get(field):
            raise Refusal(400, f"no {field} \x1b here")

    return setting(before=before)


def spelling(spell):
    return lambda server: setattr(server, "spell", lambda tokens, body: spell(server.tokenizer, tokens, body))


def by_token(tokenizer, tokens, body):
    pieces = [[each] for each in tokens] if body.get("stream") else [tokens]
    return "".join(tokenizer.decode(each, skip_special_tokens=True) for each in pieces)


def ignoring(field):
    def plant(server):
        healthy = server.chat_steps
        server.chat_steps = lambda prompt, body: healthy(
            prompt, {k: v for k, v in body.items() if k != field}
        )

    return plant


def streams_end_as(reason):
    def after(path, body, answer):
        if path != CHAT or not body.get("stream"):
            return answer
        return (json.loads(json.dumps(each).replace('"tool_calls", "', f'{reason}, "')) for each in answer)

    return setting(after=after)


def arguments(text):
    def edit(message, body):
        calls = message["tool_calls"]
        return {"tool_calls": [each | {"function": each["function"] | {"arguments": text}} for each in calls]}

    return editing(edit)


def no_empty_calls(message, body):
    calls = message["tool_calls"]
    return {"tool_calls": [c for c in calls if not body.get("stream") or c["function"]["arguments"] != "{}"]}


@pytest.mark.parametrize(("kind", "alone"), [(Vllm, False), (Vllm, True), (Sglang, False), (Gateway, True)])
def test_a_healthy_server_passes(kind, alone, serve, check):
    result = check(serve(kind, name="other"), None if alone else serve(kind), LOG)
    assert (result["differences"], result["length_tried"]) == ([], 80)
    assert result["not_exercised"] == []


FAULTS = {
    "the end token": (spelling(lambda tokenizer, tokens, _: tokenizer.decode(tokens)), ["added_text"]),
    "a prefix": (
        editing(lambda m, _: {"content": "Hi! " * bool(m["content"]) + m["content"]}),
        ["added_text"],
    ),
    "a lost start": (editing(lambda m, _: {"content": m["content"][2:]}), ["lost_text"]),
    "lost reasoning": (editing(lambda m, _: {"reasoning": ""}), ["lost_text"]),
    "all as reasoning": (
        editing(lambda m, _: {"reasoning": m["reasoning"] + m["content"], "content": ""}),
        ["reasoning_parser"],
    ),
    "no reasoning parser": (setting(reasoning_field=None), ["reasoning_parser"]),
    "a renamed field": (setting(reasoning_field="reasoning_content"), ["reasoning_field"]),
    "no stop strings": (ignoring("stop"), ["stop_strings"]),
    "split characters": (spelling(by_token), ["stream_text"]),
    "a call lost in streams": (editing(no_empty_calls), ["stream_tool_calls"]),
    "another finish reason": (streams_end_as('"stop"'), ["stream_finish"]),
    "no finish reason": (streams_end_as("null"), ["stream_finish"]),
    "a swallowed call": (editing(lambda m, _: {"tool_calls": []}), ["lost_text"]),
    "lost arguments": (arguments("{}"), ["lost_text"]),
    "invented arguments": (arguments('{"city": "Bern", "day": 7}'), ["added_text"]),
    "a cap": (setting(length_cap=70), ["length_cap"]),
    "a default length": (setting(default_length=16), ["default_length"]),
    "no tool parser": (setting(tool_parser=False), ["tools_refused"]),
    "no grammar": (refusing("response_format"), ["schema_refused"]),
    "an ignored format": (setting(enforces_formats=False), ["response_format"]),
    "no streams": (refusing("stream"), ["stream_refused"]),
    "no chat": (setting(hidden=(CHAT,)), ["chat_refused", "tools_refused", "schema_refused"]),
    "no seeds": (ignoring("seed"), ["seed"]),
    "no ids": (setting(choice_ids=lambda *_: {}), ["unchecked_chat_ids"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_has_its_name(fault, serve, check):
    plant, names = FAULTS[fault]
    plant(server := serve())
    # Broken text is broken JSON too, so the log asks for that only where it is the point.
    log = [each for each in LOG if each is not FORMAT or {"schema_refused", "response_format"} & set(names)]
    result = check(server, serve() if fault == "a renamed field" else None, log)
    assert set(result["names"]) == set(names), result["summary"]


@pytest.mark.parametrize(
    ("kind", "lack", "logged", "name"),
    [
        (Vllm, setting(tool_parser=False), TOOLS, "tools_refused"),
        (Sglang, setting(tool_parser=False), TOOLS, "tool_parser"),
        (Vllm, setting(reasoning_field=None), THOUGHT, "reasoning_parser"),
        (Vllm, refusing("response_format"), FORMAT, "schema_refused"),
        (Vllm, setting(enforces_formats=False), FORMAT, "response_format"),
        (Vllm, ignoring("seed"), {"seed": 1}, "seed"),
    ],
)
def test_a_feature_may_be_missing_unless_the_log_or_the_baseline_needs_it(
    kind, lack, logged, name, serve, check
):
    lack(server := serve(kind))
    assert check(server)["names"] == []
    assert check(server, log=[logged])["names"] == [name]
    assert check(server, serve(kind))["names"] == [name]


def test_a_tag_that_no_token_spells_is_added_text(serve, check, talker, tmp_path):
    """The wrong reasoning parser, on a model that does not reason."""
    folder = shutil.copytree(talker, tmp_path / "plain")
    (folder / "chat_template.jinja").write_text(TEMPLATE.removesuffix("<think>"))
    server = serve(folder=folder)
    assert check(server, folder=folder)["names"] == []
    editing(lambda m, _: {"content": "<think>" + m["content"]})(server)
    assert check(server, folder=folder)["names"] == ["added_text"]
    editing(lambda m, _: {"reasoning": m["content"], "content": ""})(server := serve(folder=folder))
    assert check(server, folder=folder)["names"] == ["reasoning_parser"]


def test_an_empty_reasoning_is_not_a_missing_parser(serve, check, talker):
    table = talking(talker)(range(301)).clone()
    opening, closing = serve().tokenizer.convert_tokens_to_ids(["<think>", "</think>"])
    table[opening, closing] = 60
    names = check(serve(logits=lambda tokens: table[list(tokens)]), serve())["names"]
    assert set(names) <= {"tail"}  # to the baseline, that token is a surprise


def test_a_type_of_format_counts_only_where_it_is_needed(serve, check):
    """llama-server may enforce a schema, and not `json_object`."""
    healthy, loose = serve().script, {"response_format": {"type": "json_object"}}
    server = serve(script=lambda body: None if loose.items() <= body.items() else healthy(body))
    assert check(server, log=[FORMAT])["names"] == []
    assert check(server, log=[loose])["names"] == ["response_format"]
    assert check(serve(enforces_formats=False), server)["names"] == ["response_format"]


@pytest.mark.parametrize("alone", [False, True])
def test_an_error_on_only_some_built_in_requests_counts(alone, serve, check):
    cool = itertools.count()

    def erratic(path, body):
        if path == CHAT and body.get("temperature") == 0.6 and "an orchard" in str(body) and not next(cool):
            raise Refusal(500, "sampler crashed")

    assert check(serve(before=erratic), None if alone else serve())["names"] == ["chat_refused"]


def test_a_second_call_must_arrive_too(serve, check):
    healthy = serve().script
    server = serve(script=lambda body: (text := healthy(body)) and text * (2 if body.get("tools") else 1))
    assert check(server)["names"] == []
    editing(lambda m, _: {"tool_calls": m["tool_calls"][:1]})(server)
    assert check(server)["names"] == ["lost_text"]


@pytest.mark.parametrize("piece", [7, 61, 100])
def test_a_stream_with_many_tokens_in_each_event_is_closed_by_its_count(
    piece, serve, connect_to, monkeypatch
):
    def events(path, body, answer):
        usage = ({"prompt_tokens": 9, "completion_tokens": 50 * n} for n in itertools.count())
        return ({"choices": [{"delta": {"content": "x" * 100}}], "usage": each} for each in usage)

    remote = connect_to(server := serve())
    server.after = events
    # The network may cut the stream anywhere. Here the test does, so that timing plays no part.
    monkeypatch.setattr(httpx.Response, "iter_bytes", partialmethod(httpx.Response.iter_bytes, piece))
    body, reply = remote.chat({"messages": [{"role": "user", "content": "Go"}], "stream": True}, enough=200)
    assert body["stream_options"]["continuous_usage_stats"]
    assert (reply.count, reply.finish) == (250, None)


def test_two_servers_may_both_lack_what_the_log_holds(serve, check):
    bare = serve(tool_parser=False, reasoning_field=None, enforces_formats=False)
    result = check(bare, bare, [TOOLS, FORMAT, THOUGHT])
    assert (result["names"], result["not_exercised"]) == ([], ["tool calls"])


def test_a_base_model_has_no_chat_to_check_but_its_penalties_count(serve, check, talker, tmp_path):
    base = shutil.copytree(talker, tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    plain = serve(folder=base)
    result = check(plain, plain, folder=base)
    assert (result["passed"], result["not_exercised"]) == (True, ["the chat endpoint"])
    assert check(serve(folder=base, penalty=0.1), plain, folder=base)["names"] == ["penalties"]
    assert check(plain, serve(), folder=base)["names"] == ["chat_refused"]


@pytest.mark.parametrize(("cap", "names"), [(199, ["length_cap"]), (200, [])])
def test_the_long_answer_is_as_long_as_the_log_asks(cap, names, serve, check):
    server = serve(length_cap=cap)
    result = check(server, server, [{"max_tokens": 200}, {"max_tokens": 9}], answer_tokens=None)
    assert (result["names"], result["length_tried"]) == (names, 200)


def test_the_end_of_the_context_is_no_cap(serve, check):
    result = check(serve(context=200), answer_tokens=None)
    assert result["passed"]
    assert 100 < result["length_tried"] < 200


def test_a_length_that_the_log_needs_must_be_reached(serve, check):
    ignoring("ignore_eos")(server := serve(ends=range(100, 301)))
    assert "unchecked_length" in check(server, log=[{"max_tokens": 80}])["names"]


def test_the_models_own_default_length_is_no_fault(serve, check, talker, tmp_path):
    own = shutil.copytree(talker, tmp_path / "own")
    edit_json(own / "generation_config.json", max_new_tokens=40)
    assert check(serve(default_length=40), folder=own)["names"] == []
    assert check(serve(default_length=39), folder=own)["names"] == ["default_length"]


@pytest.mark.parametrize(
    ("answer", "name"),
    [
        ("I cannot.", "tool_calls"),
        ('<tool_call>{"name": "get_weather", "arguments": {}}</tool_call>', "tool_arguments"),
    ],
)
def test_calls_are_counted_against_the_baseline(answer, name, serve, check):
    healthy = serve().script
    worse = serve(script=lambda body: answer if body.get("tools") else healthy(body))
    result = check(worse, serve(), answers=8)
    assert result["names"] == [name]
    assert any((each["candidate"], each["baseline"]) == (0, 16) for each in result["rates"])


def test_a_stream_without_ids_is_repeated_alone_before_it_counts(serve, check):
    """A gateway's stream with tools has no ids. One that differs once may have had other tokens."""
    steady, seen = serve(Gateway), set()

    def differs_once(body):
        first = body.get("tools") and body.get("stream") and body["seed"] not in seen
        seen.update([body["seed"]] if first else [])
        return "Not now." if first else steady.script(body)

    assert check(serve(Gateway, script=differs_once), steady)["names"] == []
    editing(no_empty_calls)(losing := serve(Gateway))
    assert check(losing, steady)["names"] == ["stream_tool_calls"]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_command_repeats_the_request_and_holds_no_secret(serve, check, monkeypatch):
    monkeypatch.setenv("PLANTED_KEY", "planted-key")
    refusing("tools")(server := serve(key="Bearer planted-key", name="served name"))
    (difference,) = check(server, log=[{}, TOOLS], api_key_env="PLANTED_KEY")["differences"]
    assert "on prompt 1" in difference["summary"]
    assert "no tools \\" in difference["summary"]
    assert not any(secret in json.dumps(difference) for secret in ("Secret", "planted-key", "\\u001b"))
    said = subprocess.run(
        f"{difference['command']} --noproxy '*'", shell=True, capture_output=True, check=True
    )
    assert b"no tools" in said.stdout
    body = server.requests[-1][1]
    assert (body["model"], body["messages"][0]["content"], body["tools"]) == (
        "served name",
        "Secret 1",
        TOOLS["tools"],
    )


def test_logged_requests_keep_their_fields_and_a_rare_kind_is_sampled(serve, check):
    server, common = serve(), {"temperature": 0.3, "top_p": 0.9, "stop": ["zz"], "max_tokens": 500}
    check(server, log=[*[common] * 200, TOOLS, *[common] * 200], answers=4)
    sent = [body for path, body, _ in server.requests if path == CHAT and "Secret" in str(body["messages"])]
    assert len(sent) == 6
    assert sum("tools" in body for body in sent) == 2
    assert all(body.items() >= (common | {"max_tokens": 64}).items() for body in sent if "tools" not in body)
