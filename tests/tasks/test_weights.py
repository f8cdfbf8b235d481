"""gate=tasks, and the tasks check of gate=release, where a side is weights that run here."""

import json
import shutil

import pytest
import torch
import transformers
from support.endpoint import doubles, run_tasks
from support.planted import plant, with_logits
from support.stand_in import Vllm
from support.tiny import EOS

import gates
from gates.common.errors import InputError
from gates.sides import job

SEVENS = [{"prompt": f"Name {number}.", "expected": 7} for number in range(20)]
LOOSE = {"gate__tasks__max_drop": 0.2, "policy__weights__down": "row_fp8"}


def saying(model, text):
    """A change for `plant`: it answers `text` and ends, by a margin that leaves the other logits alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    first, *rest = [*tokenizer.encode(text, add_special_tokens=False), EOS]
    assert rest == [EOS]

    def edit(logits, positions, phase):
        logits[:, first if phase == "prefill" else EOS] += 100

    return with_logits(edit)


@pytest.mark.slow
@pytest.mark.parametrize(("said", "verdict", "lost"), [("7", "promote", 0), ("8", "reject", 20)])
def test_weights_are_judged_by_their_own_answers(tmp_path, model, monkeypatch, said, verdict, lost):
    plant(monkeypatch, saying(model, "7"), "baseline")
    plant(monkeypatch, saying(model, said))
    result = run_tasks(tmp_path, SEVENS, None, None, model, **LOOSE)
    tasks = result["gates"]["tasks"]
    assert (result["verdict"], tasks["lost"], tasks["candidate"]["output_tokens"]) == (verdict, lost, 40)
    assert [name for name, check in result["gates"].items() if check["decides"]] == [
        "batch",
        "tasks",
        "artifact",
    ]


@pytest.mark.slow
def test_a_nan_rejects_though_the_answer_before_it_is_right(tmp_path, model, monkeypatch):
    def fail(logits, positions, phase):
        logits[:] += torch.nan if phase == "decode" else 0

    plant(monkeypatch, saying(model, "7"), "baseline", "candidate")
    plant(monkeypatch, with_logits(fail))
    tasks = run_tasks(tmp_path, SEVENS, None, None, model, **LOOSE)["gates"]["tasks"]
    assert (tasks["passed"], tasks["inconclusive"], tasks["lost"]) == (False, False, 0)


@pytest.mark.slow
@pytest.mark.parametrize("served_side", [0, 1])
@pytest.mark.parametrize("served", ["7", "8"])
def test_weights_pair_with_an_endpoint(tmp_path, model, endpoint, monkeypatch, served_side, served):
    sides = [None, None]
    sides[served_side] = endpoint(reply=lambda number: {"content": served if number < 12 else "7"})
    plant(monkeypatch, saying(model, "7"), ("candidate", "baseline")[served_side])
    result = run_tasks(tmp_path, SEVENS, *sides, model, gate__tasks__max_drop=0.2)
    drop = 0 if served == "7" else 0.6 if served_side else -0.6
    assert (result["gates"]["tasks"]["drop"], result["verdict"]) == (
        drop,
        "reject" if drop > 0 else "promote",
    )
    assert ("artifact" in result["gates"]) == (served_side == 0)


@pytest.mark.slow
def test_the_candidates_files_still_decide_beside_an_endpoint(tmp_path, model, endpoint):
    other = shutil.copytree(model, tmp_path / "other")
    (other / "chat_template.jinja").write_text("{{ messages[0].content }}")
    baseline = endpoint()
    result = run_tasks(tmp_path, SEVENS, baseline, None, model, policy__checkpoint=str(other))
    assert (result["verdict"], baseline.requests) == ("reject", [])
    assert "chat_template" in result["summary"]


def test_a_field_that_only_one_side_would_apply_is_refused(tmp_path, model, endpoint):
    records = [doubles(1)[0] | {"temperature": 0, "response_format": {"type": "json_object"}}]
    with pytest.raises(InputError, match="sets response_format"):
        run_tasks(tmp_path, records, None, endpoint(), model)


@pytest.mark.slow
def test_a_recording_can_be_the_baseline_and_not_the_candidate(tmp_path, model, endpoint):
    seven = transformers.AutoTokenizer.from_pretrained(model).convert_tokens_to_ids("7")
    table = torch.zeros(301, 301)
    table[:, seven], table[seven, EOS] = 10, 20
    server, recording = (
        Vllm(model, logits=lambda tokens: table[list(tokens)]),
        str(tmp_path / "recording.json"),
    )
    run_tasks(
        tmp_path, SEVENS, server, server, model, gate__name="strict", baseline__server__record=recording
    )
    server.stop()
    candidate = endpoint(reply=lambda number: {"content": "7" if number else "8"})
    tasks = run_tasks(tmp_path, SEVENS, None, candidate, model, baseline__recording=recording)["gates"][
        "tasks"
    ]
    assert (tasks["baseline"]["accuracy"], tasks["lost"]) == (1, 1)
    with pytest.raises(InputError, match="can only be the baseline"):
        run_tasks(tmp_path, SEVENS, candidate, None, model, policy__recording=recording)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("today", "said", "verdict"),
    [(None, "7", "promote"), (None, "8", "reject"), ("8", "8", "promote"), ("7", "8", "reject")],
)
def test_under_the_release_gate_only_a_conclusive_drop_rejects(
    tmp_path, model, monkeypatch, today, said, verdict
):
    """The sides' first tokens are a near-tie, so their KL is tiny whichever the candidate takes."""
    ids = transformers.AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(["7", "8"])

    def leaning(text):
        def edit(logits, positions, phase):
            logits[:] = 0
            logits[:, ids if phase == "prefill" else EOS] = 30
            logits[:, ids["78".index(text)]] += 0.01

        return with_logits(edit)

    plant(monkeypatch, leaning("7"), "baseline")
    plant(monkeypatch, leaning(said))
    long = {"gate__name": "release", "generation__max_new_tokens": 50, "generation__stop_at_eos": False}
    if today:  # an incumbent, whose accuracy is then the one to keep
        plant(monkeypatch, leaning(today), "incumbent")
        long["incumbent__name"] = "bf16"
    result = run_tasks(tmp_path, [*SEVENS, {"prompt": "Hello."}], None, None, model, **long)
    tasks = result["gates"]["tasks"]
    assert (result["verdict"], result["gates"]["release"]["passed"], tasks["prompts"]) == (verdict, True, 20)
    assert (tasks["decides"], tasks["inconclusive"]) == (verdict == "reject", verdict == "promote")


@pytest.mark.slow
def test_the_default_model_is_no_baseline_for_an_endpoint(tmp_path, model, endpoint, monkeypatch):
    opened = job.open_model
    monkeypatch.setattr(job, "open_model", lambda settings, remote: opened(type(settings)(path=str(model))))
    (tasks := tmp_path / "tasks.json").write_text(json.dumps(SEVENS))
    with pytest.raises(InputError, match="would be the default model"):
        gates.run("gate=tasks", f"prompts.file={tasks}", f"policy.server.url={endpoint().url}")
