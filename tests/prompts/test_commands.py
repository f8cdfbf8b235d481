"""The prompts' settings, from the command line to result.json."""

import json
import shutil
from pathlib import Path

import pytest

from gates.cli import main

HERE = Path(__file__).parent


@pytest.fixture
def gates(tmp_path, monkeypatch):
    shutil.copytree(HERE.parent / "stored" / "model", tmp_path / "model")
    monkeypatch.chdir(tmp_path)

    def gates(*arguments, code=0):
        shared = "model.path=model device=cpu generation.max_new_tokens=4 gate.throughput.enabled=false"
        assert main([*shared.split(), "hydra.run.dir=run", *arguments]) == code
        return json.loads(Path("run/result.json").read_text())

    return gates


@pytest.mark.slow
def test_an_option_reaches_the_template_with_its_type(gates):
    Path("model/chat_template.jinja").write_text("{{ 'a' if enable_thinking is false else 'b c d' }}")
    thinking, quick = (
        gates("prompts.limit=1", *option)["prompts"][0]["prompt_tokens"]
        for option in ([], ["prompts.template_options.enable_thinking=false"])
    )
    assert len(quick) == 1 < len(thinking)


@pytest.mark.slow
def test_a_request_that_cannot_run_stops_a_promotion_until_it_is_allowed(gates):
    log = [{"model": "m", "prompt": "road dog"}, {"path": "/health"}]
    image = {"model": "m", "messages": [{"role": "user", "content": [{"type": "image_url"}]}]}
    Path("text.json").write_text(json.dumps(log))
    Path("mixed.json").write_text(json.dumps([*log, image]))
    gates("policy=lossless", "prompts.file=text.json")
    (found,) = gates("policy=lossless", "prompts.file=mixed.json", code=1)["gates"]["artifact"]["differences"]
    assert (found["name"], "entry 3" in found["summary"]) == ("unread_requests", True)
    gates("policy=lossless", "prompts.file=mixed.json", "gate.allow=[unread_requests]")
