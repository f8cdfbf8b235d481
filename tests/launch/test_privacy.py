"""Text from prompts.file, and the answers to it, stay in result.json, report.html and a terminal."""

import json
import re
import sys
from pathlib import Path

import pytest
from report.samples import gate_result
from support.stand_in import Refusal, Vllm

import gates
from gates.cli import main
from gates.common.text import quoted
from gates.results.public import public
from gates.results.result import read_result
from gates.results.schema import validate
from gates.sides.job import Job

MARKER = "zq7vk"


@pytest.fixture
def command(quick, tmp_path, monkeypatch):
    """Overrides for prompts that hold the marker. Every token of an answer reads as the marker too."""
    file = tmp_path / "traffic.txt"
    file.write_text("".join(f"{MARKER} asks, {number} {MARKER}\n" for number in range(4)))
    text = Job.text
    monkeypatch.setattr(Job, "text", lambda job, tokens: f"{MARKER} it's \"{text(job, tokens)}{MARKER}")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return [*quick, f"prompts.file={file}"]


@pytest.fixture
def holders(capfd):
    """The names of the files here, and of the streams, in which the marker stands."""

    def find():
        texts = [(path.name, path.read_text()) for path in Path().rglob("*") if path.is_file()]
        texts += zip(("stdout", "stderr"), capfd.readouterr(), strict=True)
        return {name for name, text in texts if MARKER in text}

    return find


def token_ids(value, key=""):
    if isinstance(value, dict):
        return [found for name, each in value.items() for found in token_ids(each, name)]
    if isinstance(value, list):
        return [found for each in value for found in token_ids(each, key)]
    is_id = re.fullmatch(r"(prompt_|baseline_|candidate_)?tokens?", key) and isinstance(value, int)
    return [value] if is_id and value >= 0 else []


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "policy=nvfp4_all gate.measure_quality=true",
        "policy=nvfp4_all gate=release",
        "policy=nvfp4_all mode=trace",
        "policy=nvfp4_all mode=rank",
        "mode=search gate=quality search.formats=[lossless12,nvfp4]",
        "policy=bf16 export.path=exported",
        "-m policy=nvfp4_all resume=true",
    ],
)
def test_a_run_of_each_mode(command, holders, overrides):
    assert main([*command, *overrides.split(), "hydra.run.dir=out"]) in (0, 1)
    Path("exported/model.safetensors").unlink(missing_ok=True)
    found = holders()
    assert found <= {"result.json", "report.html"}
    assert "result.json" in found or "rank" in overrides or "trace" in overrides
    (file,) = Path().rglob("result.public.json")
    shared, whole = read_result(file), read_result(file.with_name("result.json"))
    assert (token_ids(shared), bool(token_ids(whole))) == ([], "rank" not in overrides)
    assert shared["verdict"] == whole["verdict"]
    others = [path for path in Path().rglob("*.*") if path.is_file() and path.name != "result.json"]
    hashes = [whole["fingerprints"]["prompts"]]
    hashes += [each["reference"]["checksum"] for each in whole.get("trace", {}).get("breakpoints", [])]
    pages = "".join(path.read_text() for path in others if path.name != "report.html")
    assert not any(each in pages for each in hashes)


@pytest.mark.slow
def test_public_results_merge_as_the_whole_ones_do(command, holders):
    assert main([*command, "-m", "policy=lossless,nvfp4_all", "hydra.sweep.dir=sweep"]) == 1
    assert main(["merge", "sweep", "--output", "whole"]) == 1
    for name in ("result.json", "report.html"):
        for path in Path("sweep").rglob(name):
            path.unlink()
    assert main(["merge", "sweep", "--output", "shared"]) == 1
    assert main(["merge", "sweep/0/result.public.json", "--output", "one"]) == 0
    assert Path("whole/summary.csv").read_text() == Path("shared/summary.csv").read_text()
    assert re.search(r"prompt \d, step \d", Path("shared/summary.md").read_text())
    assert holders() == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("terminal", "ci", "shown"), [(True, "", True), (True, "true", False), (False, "", False)]
)
def test_a_bad_record_is_quoted_only_to_a_person(command, holders, monkeypatch, terminal, ci, shown):
    Path("../bad.jsonl").write_text(f'{{"prompt": "fine"}}\n{{"prompt": it\'s "{MARKER}\n')
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    monkeypatch.setenv("CI", ci)
    assert main([*command, "prompts.file=../bad.jsonl", "hydra.run.dir=out"]) == 2
    assert holders() == {"result.json", "report.html", *["stdout"] * shown}
    assert "line 2" in Path("out/summary.md").read_text()
    with pytest.raises(gates.InputError) as raised:
        gates.run(*command, "prompts.file=../bad.jsonl")
    assert (MARKER in str(raised.value)) == shown


@pytest.mark.slow
def test_a_crash_that_names_the_text(command, script, holders):
    script(RuntimeError(f"cannot handle {MARKER}"))
    assert main([*command, "-m", "hydra.sweep.dir=out"]) == 3
    assert holders() == {"result.json", "report.html"}
    assert "RuntimeError" in Path("out/junit.xml").read_text()


@pytest.mark.slow
def test_a_server_that_repeats_the_prompt(command, holders):
    server = Vllm(Path(command[0].partition("=")[2]))

    def refuse(path, body):
        if body and body.get("max_tokens") == 8:
            raise Refusal(400, f"Bad input: {server.tokenizer.decode(body['prompt'])} {body['prompt']}")

    server.before = refuse
    try:
        assert main([*command, f"policy.server.url={server.url}", "hydra.run.dir=out"]) == 2
    finally:
        server.stop()
    assert holders() == {"result.json", "report.html"}


@pytest.mark.slow
def test_a_server_that_fails_in_chat(command, holders):
    server = Vllm(Path(command[0].partition("=")[2]))

    def refuse(path, body):
        if "chat" in path and body.get("stream") and MARKER in str(body):
            raise Refusal(400, f"Bad input: {body['messages']}")

    def message(text, prompt, body):
        return {"content": MARKER if MARKER in str(body) else text, "tool_calls": []}

    server.before, server.message = refuse, message
    small = ["gate.chat.answers=2", "gate.chat.answer_tokens=8", "prompts.chat=true", "hydra.run.dir=out"]
    try:
        assert main([*command, f"policy.server.url={server.url}", *small]) == 1
    finally:
        server.stop()
    private = {path.name for path in Path("out/private").glob("chat-stream_refused-*")}
    found = holders()
    assert found >= private | {"result.json"} > {"result.json"}
    assert found <= {"result.json", "report.html", *(path.name for path in Path("out/private").iterdir())}


def with_check(**check):
    result = gate_result(prompts=1)
    result["prompts"][0]["text"] = f"{MARKER} wants to know why bread goes stale"
    result["config"] |= {"prompts": {"file": "traffic.txt"}}
    result["gates"]["new"] = {"passed": True, "decides": False, "summary": "Fine."} | check
    return result


@pytest.mark.parametrize(
    "check",
    [
        {"answer": MARKER},
        {
            "rows": [
                {"said": [MARKER], "ids": [[4711, 12]], "first_token": 4711, "scores": {f" {MARKER}": 0.5}}
            ]
        },
        {"summary": f"It says {quoted(chr(34) + MARKER + chr(92))} (id 4711), then {quoted(MARKER)}."},
        {"summary": "The sides' answers: {!r} and {!r}.".format(f"it's {MARKER}", f"'{MARKER}\"")},
        {"summary": f"`a`'s answer is 'it's {MARKER}', or [4711, 12] \"{MARKER}"},
        {"differences": [{"name": "a", "summary": f"It drops {MARKER} wants to know why bread."}]},
    ],
)
def test_a_new_check_cannot_leak_by_forgetting(check):
    result = with_check(**check)
    assert not re.search(f"{MARKER}|4711", json.dumps(public(result)))
    result["config"]["prompts"]["file"] = None
    assert public(result) is result


def test_what_is_no_traffic_stays():
    summary = "Prompt 3's answer loses \"<tool_call>\". Run: gates 'prompts.file=a b' (it's quick)."
    check = {"summary": summary, "share": 0.25, "allowed": ["pace"], "differences": [{"name": "pace"}]}
    result = with_check(**check)
    assert public(result)["gates"]["new"] == result["gates"]["new"]


def test_the_public_copy_of_each_stored_result_is_a_whole_result():
    files = list((Path(__file__).parents[1] / "stored").rglob("result.json"))
    assert files
    for file in files:
        result = read_result(file)
        result["config"]["prompts"]["file"] = "traffic.txt"
        assert token_ids(validate(public(result))) == []
