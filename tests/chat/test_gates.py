"""The chat check, and a template's reference, in whole gate runs."""

import json
import shutil

import pytest
from support.planted import run_gate
from support.stand_in_chat import TEMPLATE

from gates.common.hashing import digest
from gates.results.schema import validate

pytestmark = pytest.mark.slow

CHAT = {"gate__chat__enabled": True, "gate__chat__answers": 2, "gate__chat__answer_tokens": 40}


def gate(folder, baseline, candidate, **overrides):
    """Each side is a stand-in, or a recording's path."""
    for key, side in (("baseline", baseline), ("policy", candidate)):
        name, value = ("server__url", side.url) if hasattr(side, "url") else ("recording", str(side))
        overrides[f"{key}__{name}"] = value
    return validate(run_gate(folder, prompts__chat=True, **overrides))


def names(result, check="chat"):
    return [each["name"] for each in result["gates"][check]["differences"]]


@pytest.fixture
def folder(talker, tmp_path):
    """A run's folder is its model's, so each test has its own."""
    return shutil.copytree(talker, tmp_path / "model")


@pytest.mark.parametrize("told", [True, False])
def test_a_default_penalty_rejects_until_it_is_allowed(told, serve, folder):
    plain, penalized = serve(scale_out=told), serve(scale_out=told, penalty=0.1)
    result = gate(folder, plain, penalized, **CHAT)
    assert (result["verdict"], names(result)) == ("reject", ["penalties"])
    result = gate(folder, plain, penalized, **CHAT, gate__allow=["penalties"])
    assert (result["verdict"], result["gates"]["chat"]["allowed"]) == ("promote", ["penalties"])
    assert any("tried up to 40 tokens" in each for each in result["notes"])


def test_the_baselines_server_is_the_reference_for_the_template(serve, folder):
    custom, twin, ruined = serve(), serve(), serve()
    custom.tokenizer.chat_template = twin.tokenizer.chat_template = "Be nice. " + TEMPLATE
    ruined.tokenizer.chat_template = "Be nice. " + TEMPLATE.replace("message.content", "''")
    assert gate(folder, custom, twin)["verdict"] == "promote"
    for candidate in (ruined, serve()):
        (difference,) = gate(folder, custom, candidate)["gates"]["artifact"]["differences"]
        assert difference["name"] == "chat_template"
        assert "another chat template than the baseline's" in difference["summary"]


def test_a_recording_holds_the_chats_and_an_old_one_stops_a_promotion(serve, folder, tmp_path):
    healthy, short, path = serve(), serve(default_length=16), tmp_path / "short.json"
    live = gate(folder, short, healthy, **CHAT, baseline__server__record=str(path))
    short.stop()
    replayed = gate(folder, path, healthy, **CHAT)
    assert (live["verdict"], replayed["verdict"]) == ("promote", "promote")
    assert "KL of the tail" in [each["name"] for each in replayed["gates"]["chat"]["statistics"]]
    assert names(gate(folder, healthy, path, **CHAT)) == ["default_length"]

    stored = json.loads(path.read_text())
    findings = stored["content"]["findings"]
    del findings["chat"], findings["tokenized"][digest(["a", True])]
    path.write_text(json.dumps(stored | {"version": 1, "checksum": digest(stored["content"])}))
    for sides in ((path, healthy), (healthy, path)):
        result = gate(folder, *sides, **CHAT)
        assert (names(result), names(result, "artifact")) == (["unrecorded_chat"], ["unrecorded_ids"])
    allowed = gate(folder, path, healthy, **CHAT, gate__allow=["unrecorded_chat", "unrecorded_ids"])
    assert (result["verdict"], allowed["verdict"]) == ("reject", "promote")
