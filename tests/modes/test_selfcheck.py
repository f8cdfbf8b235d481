"""One server against itself."""

import shutil

import pytest
from support.planted import run_gate
from support.served import chain
from support.stand_in import Vllm

from gates.cli import main
from gates.common.errors import InputError
from gates.results.result import read_result


@pytest.fixture
def weightless(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


def selfcheck(server, weightless, folder, *overrides):
    given = [f"model.path={weightless}", f"policy.server.url={server.url}", f"hydra.run.dir={folder}"]
    try:
        code = main(["mode=selfcheck", *given, "prompts.limit=4", "generation.max_new_tokens=8", *overrides])
    finally:
        server.stop()
    return code, read_result(folder / "result.json")


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "code", "word"), [(0.05, 0, "PASSED"), (3.0, 1, "FAILED")])
def test_a_stale_cache_fails_and_its_twin_passes(noise, code, word, model, weightless, tmp_path, capsys):
    server = Vllm(model, logits=chain(), cached_logits=chain(noise))
    found, result = selfcheck(server, weightless, tmp_path / "run", "gate.chat.enabled=false")
    screen = " ".join(capsys.readouterr().out.split())
    assert (found, "baseline" in result) == (code, False)
    assert f"SELFCHECK {word}" in screen
    assert "cannot see damaged weights" in screen
    assert ("from the prefix cache" in result["summary"]) == bool(code)


@pytest.mark.slow
@pytest.mark.parametrize(("changes", "names"), [({}, []), ({"penalty": 3.0}, ["penalties"])])
def test_it_runs_the_chat_check(changes, names, model, weightless, tmp_path):
    server = Vllm(model, logits=chain(), **changes)
    code, result = selfcheck(server, weightless, tmp_path / "run", "gate.chat.answer_tokens=32")
    assert (code, [each["name"] for each in result["gates"]["chat"]["differences"]]) == (len(names), names)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "needs a running server"),
        ({"policy__server__url": "http://127.0.0.1:9", "baseline__weights__down": "int8"}, "has no baseline"),
        ({"policy__server__url": "http://127.0.0.1:9", "policy__server__record": "a"}, "writes no recording"),
    ],
)
def test_what_it_cannot_do_is_refused_before_any_request(given, message, model):
    with pytest.raises(InputError, match=message):
        run_gate(model, mode="selfcheck", **given)
