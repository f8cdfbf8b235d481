"""gate=tasks between chat endpoints that give only text."""

import json
from collections import Counter

import pytest
from support.endpoint import doubles, run_tasks, write_tasks
from support.stand_in import Refusal

from gates.cli import main
from gates.common.errors import InputError, ServerError
from gates.engines.server import client
from gates.results.result import read_result

LOOSE = {"gate__tasks__max_drop": 0.2}
"""Under this limit, 16 prompts on which the sides agree are enough."""


def outcome(result):
    return "inconclusive" if result["gates"]["tasks"]["inconclusive"] else result["verdict"]


def test_equal_sides_promote_with_no_model_and_get_only_the_tasks(tmp_path, endpoint):
    sides = endpoint(wrong=range(20)), endpoint(wrong=range(20), tokens=15)
    result = run_tasks(tmp_path, doubles(200), *sides)
    tasks = result["gates"]["tasks"]
    assert (result["verdict"], tasks["prompts"], tasks["token_ratio"]) == ("promote", 200, 1.5)
    assert tasks["candidate"] == {"accuracy": 0.9, "cut": 0, "output_tokens": 3000}
    assert "do not apply: tokens, batch, paths, artifact, throughput" in result["notes"][-1]
    for side in sides:
        posted = [(path, body) for path, body, _ in side.requests if body]
        assert {path for path, body, _ in side.requests if not body} == {"/v1/models"}
        assert {(path, body["temperature"], body["model"]) for path, body in posted} == {
            ("/v1/chat/completions", 0, "tiny")
        }
        asked = Counter(body["messages"][0]["content"] for _, body in posted)
        assert asked == Counter(each["prompt"] for each in doubles(200))


def test_a_drop_rejects_with_what_was_lost_and_gained(tmp_path, endpoint):
    sides = endpoint(wrong=[0, 39]), endpoint(wrong=range(15), cut=[1, 20])
    result = run_tasks(tmp_path, doubles(40), *sides)
    tasks = result["gates"]["tasks"]
    assert (outcome(result), tasks["lost"], tasks["gained"], tasks["candidate"]["cut"]) == (
        "reject",
        14,
        1,
        2,
    )
    assert (tasks["baseline"]["accuracy"], tasks["candidate"]["accuracy"]) == (38 / 40, 25 / 40)
    assert [result["prompts"][0][f"{side}_text"] for side in ("baseline", "candidate")] == [
        "That makes 1."
    ] * 2
    assert result["summary"].endswith("1 of the 14 lost answers hit the length limit.")
    assert tasks["changed"][0] == {
        "name": f"{tmp_path / 'tasks.jsonl'}, line 2",
        "lost": True,
        "text": "Double 1.",
        "expected": "2",
        "baseline_text": "That makes 2.",
        "candidate_text": "That makes 3.",
    }


def test_agreement_on_forty_shows_nothing_however_often_they_repeat(tmp_path, endpoint):
    candidate = endpoint()
    result = run_tasks(tmp_path, doubles(40) * 6 + [{"prompt": "Double 99."}], endpoint(), candidate)
    assert (outcome(result), result["verdict"]) == ("inconclusive", "reject")
    assert result["gates"]["tasks"]["prompts_needed"] == 189
    assert sum(bool(body) for _, body, _ in candidate.requests) == 40
    assert "1 of its prompts have no expected" in result["notes"][0]
    assert "200 of its prompts repeat" in result["notes"][1]


@pytest.mark.parametrize(
    ("baseline", "candidate", "cause"),
    [
        ({"wrong": range(40)}, {"wrong": range(40)}, "so few right"),
        ({"wrong": range(38)}, {"wrong": range(40)}, "so few right"),
        ({"wrong": range(25), "cut": range(25)}, {"wrong": range(25), "cut": range(25)}, "cut off and wrong"),
        ({"wrong": range(12), "cut": range(12)}, {"wrong": range(30, 40)}, "where the baseline was cut off"),
        ({"wrong": range(25)}, {"wrong": range(25)}, None),
        ({"cut": range(40)}, {"cut": range(40)}, None),
        ({"wrong": range(12)}, {"wrong": range(30, 40)}, None),
    ],
)
def test_a_baseline_that_could_hardly_be_beaten_promotes_nothing(
    tmp_path, endpoint, baseline, candidate, cause
):
    result = run_tasks(tmp_path, doubles(40), endpoint(**baseline), endpoint(**candidate), **LOOSE)
    assert outcome(result) == ("inconclusive" if cause else "promote")
    assert (cause or "within the limit") in result["summary"]
    assert result["gates"]["tasks"]["prompts_needed"] is None


@pytest.mark.parametrize(
    ("parses", "expected"),
    [((True, True), "promote"), ((True, False), "reject"), ((False, False), "inconclusive")],
)
def test_tool_calls_count_only_where_a_client_gets_them(tmp_path, endpoint, parses, expected):
    def call(number):
        return {"name": "double", "arguments": json.dumps({"n": number})}

    def serving(parsed):
        def reply(number):
            if number < 20:
                return (
                    {"tool_calls": [{"function": call(number)}]}
                    if parsed
                    else {"content": json.dumps(call(number))}
                )
            return {"content": str(2 * number)}

        return endpoint(reply=reply)

    records = [each | {"expected": call(number)} for number, each in enumerate(doubles(20))] + doubles(40)[
        20:
    ]
    assert outcome(run_tasks(tmp_path, records, *map(serving, parses), **LOOSE)) == expected


def test_a_records_own_fields_are_sent_and_its_length_is_capped(tmp_path, endpoint):
    record = doubles(1)[0] | {"temperature": 0.7, "stop": ["\n"], "max_tokens": 900}
    run_tasks(tmp_path, [record], endpoint(), candidate := endpoint())
    sent = {"messages": [{"role": "user", "content": "Double 0."}], "model": "tiny", "max_tokens": 6}
    assert candidate.requests[-1][1] == sent | {"temperature": 0.7, "stop": ["\n"]}


def test_an_api_under_another_root_that_lists_no_models_is_asked_by_name(tmp_path, endpoint):
    candidate = endpoint()
    candidate.at_api_chat_completions = candidate.at_v1_chat_completions
    named = {"policy__server__url": f"{candidate.url}/api/chat/completions", "policy__server__model": "big"}
    result = run_tasks(tmp_path, doubles(16), endpoint(), candidate, **named, **LOOSE)
    assert (result["verdict"], result["candidate"]["server"]["model"]) == ("promote", "big")


def test_a_server_that_would_answer_to_any_name_is_held_to_its_own(tmp_path, endpoint):
    with pytest.raises(InputError, match="has no model 'big'"):
        run_tasks(tmp_path, doubles(1), endpoint(), endpoint(owner="llamacpp"), policy__server__model="big")


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("failures", [6, 7])
def test_a_request_is_tried_again_and_never_counts_as_wrong(tmp_path, endpoint, monkeypatch, side, failures):
    left = [500, 429, 503, 500, 502, 500, 500][:failures]

    def fail(path, body):
        if body and body["messages"][0]["content"] == "Double 3." and left:
            raise Refusal(left.pop())

    monkeypatch.setattr(client, "FIRST_PAUSE", 0)
    sides = [endpoint(), endpoint()]
    sides[side].before = fail
    if failures == 6:
        assert run_tasks(tmp_path, doubles(16), *sides, **LOOSE)["verdict"] == "promote"
    else:
        with pytest.raises(ServerError, match="keeps answering HTTP 500"):
            run_tasks(tmp_path, doubles(16), *sides)


@pytest.mark.parametrize(
    "sent", [{"error": {"message": "busy"}}, {"choices": []}, {"choices": [{}]}, b"<html>"]
)
def test_a_success_without_an_answer_is_a_fault(tmp_path, endpoint, sent):
    broken = endpoint(after=lambda path, body, answer: sent if body else answer)
    with pytest.raises(ServerError):
        run_tasks(tmp_path, doubles(1), broken, endpoint())


@pytest.mark.parametrize(
    ("records", "overrides", "message"),
    [
        ([{"prompt": "Double 1."}], {}, "named expected"),
        ([{"input_ids": [1, 2], "expected": 1}], {}, "asked in chat"),
        ([*doubles(1), {"prompt": "Double 1.", "expected": {"a": 1}}], {}, "line 2 expects"),
        (doubles(1), {"prompts__file": None}, "Set prompts.file"),
        (doubles(1), {"gate__tasks__scorer": None}, "needs a scorer"),
        (doubles(1), {"gate__tasks__max_drop": 2}, "a share from 0 to 1"),
        (doubles(1), {"gate__tasks__metric": "acc"}, "choose among logged samples"),
        (doubles(1), {"gate__throughput__max_memory_gib": 1}, "max_memory_gib needs more"),
        (doubles(1), {"policy__server__record": "a.json"}, "record needs more"),
        (doubles(1), {"incumbent__name": "today"}, "An incumbent needs gate=release"),
        (doubles(1), {"mode": "search"}, "cannot go by accuracy"),
    ],
)
def test_bad_input_is_refused_before_any_request(tmp_path, endpoint, records, overrides, message):
    side = endpoint()
    with pytest.raises(InputError, match=message):
        run_tasks(tmp_path, records, side, side, **overrides)
    assert not side.requests


@pytest.mark.slow
def test_a_sweep_and_its_merge_show_each_outcome_and_keep_texts_and_keys_private(
    tmp_path, endpoint, monkeypatch, capsys
):
    def serving(wrong):
        return endpoint(
            key="Bearer sk-kestrel-key", reply=lambda n: {"content": f"heron{n}" + "s" * (n in wrong)}
        )

    monkeypatch.setenv("KEY", "sk-kestrel-key")
    records = [{"prompt": f"Is osprey {number} here?", "expected": f"heron{number}"} for number in range(20)]
    urls = ",".join(serving(wrong).url for wrong in ((), range(3), range(15)))
    command = ["gate=tasks", f"prompts.file={write_tasks(tmp_path, records)}", "gate.tasks.max_drop=0.2"]
    command += [f"baseline.server.url={serving(()).url}", f"policy.server.url={urls}"]
    command += [f"{side}.server.api_key_env=KEY" for side in ("baseline", "policy")]
    sweep, merged = tmp_path / "sweep", tmp_path / "merged"
    assert main(["-m", *command, f"hydra.sweep.dir={sweep}"]) == 1
    assert main(["merge", str(sweep), "--output", str(merged)]) == 1
    for folder in (sweep, merged):
        table = (folder / "summary.md").read_text()
        assert all(word in table for word in ("PROMOTE", "INCONCLUSIVE", "REJECT", "25.0% (-75.0)"))
    assert read_result(sweep / "2/result.public.json")["gates"]["tasks"]["lost"] == 15

    private = [sweep / "2/result.json", sweep / "2/report.html"]
    assert all(word in path.read_text() for path in private for word in ("osprey", "heron0s"))
    files = [path for root in (sweep, merged) for path in root.rglob("*") if path.is_file()]
    assert not [path for path in files if "kestrel" in path.read_text()]
    shared = [
        path.read_text()
        for path in files
        if path.name != "result.json" and path.match("?/report.html") is False
    ]
    for text in (*shared, *capsys.readouterr()):
        assert "osprey" not in text
        assert "heron" not in text


def test_a_rejection_fits_one_screen(tmp_path, endpoint, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("gates.report.for_screen", lambda result: result)
    write_tasks(tmp_path, doubles(40))
    candidate = endpoint(reply=lambda number: {"content": "Well, let me see. " * 50})
    sides = f"baseline.server.url={endpoint().url}", f"policy.server.url={candidate.url}"
    assert main(["gate=tasks", "prompts.file=tasks.jsonl", *sides, "hydra.run.dir=out"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert sum(-(-max(1, len(line)) // 80) for line in lines) <= 24
    assert any("That makes 2." in line for line in lines)


@pytest.mark.parametrize(
    ("varied", "asked"),
    [("gate.cache_baseline=true", 1), ("gate.cache_baseline=false", 2), ("generation.max_new_tokens=8,9", 2)],
)
def test_a_sweep_asks_its_baseline_once_for_each_request(varied, asked, tmp_path, endpoint):
    baseline, good, bad = endpoint(), endpoint(), endpoint(wrong=range(12))
    sweep = [
        *(
            "-m",
            "gate=tasks",
            "gate.tasks.max_drop=0.2",
            f"prompts.file={write_tasks(tmp_path, doubles(20))}",
        ),
        *(f"baseline.server.url={baseline.url}", varied, f"policy.server.url={good.url},{bad.url}"),
    ]
    for run in (1, 2):  # the next sweep asks again, as the URL may serve another model by then
        assert main([*sweep, f"hydra.sweep.dir={tmp_path / str(run)}"]) == 1
        assert sum(bool(body) for _, body, _ in baseline.requests) == 20 * asked * run
    results = [read_result(tmp_path / "1" / job / "result.json") for job in "01"]
    assert [(each["verdict"], each["gates"]["tasks"]["lost"]) for each in results] == [
        ("promote", 0),
        ("reject", 12),
    ]
