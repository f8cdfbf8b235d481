"""gate=tasks on samples that lm-evaluation-harness 0.4.13 logged for SmolLM2-135M and its Q4_K_M file."""

import gzip
import json
from pathlib import Path

import pytest
from support.planted import settings_for

import gates
from gates.common.errors import InputError
from gates.launch.modes import run
from gates.results.schema import validate

LOGS = Path(__file__).parent / "logs"


def log(side, task):
    return next((LOGS / side).glob(f"samples_{task}_*"))


def samples(task, side="original"):
    return list(map(json.loads, log(side, task).read_text().splitlines()))


def written(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def judge(baseline, candidate, **overrides):
    sides = {"baseline__scores": str(baseline), "policy__scores": str(candidate)}
    settings = settings_for(
        "no/such-model", gate__name="tasks", gate__tasks__max_drop=0.3, **sides | overrides
    )
    return validate(run(settings, Path()))


def figures(result):
    tasks = result["gates"]["tasks"]
    return (
        tasks["prompts"],
        tasks["baseline"]["accuracy"],
        tasks["candidate"]["accuracy"],
        tasks["lost"],
        tasks["gained"],
    )


@pytest.mark.parametrize(
    ("metric", "expected"), [("acc", (20, 0.6, 0.7, 0, 2)), ("acc_norm", (20, 0.65, 0.75, 0, 2))]
)
def test_the_chosen_metric_is_paired_by_document_in_any_order(tmp_path, metric, expected):
    records = samples("pick_sum", "q4")[::-1]
    records[0]["arguments"] = dict(reversed(records[0]["arguments"].items()))
    backwards = written(tmp_path / "renamed.jsonl", records)
    result = judge(log("original", "pick_sum"), backwards, gate__tasks__metric=metric)
    assert (result["verdict"], figures(result)) == ("promote", expected)


def test_a_document_counts_once_however_many_filters_or_repeats_it_has(tmp_path):
    twice = tmp_path / "twice.jsonl.gz"
    twice.write_bytes(gzip.compress(log("q4", "add_up").read_bytes() * 2))
    result = gates.run(
        "gate=tasks",
        f"baseline.scores={log('original', 'add_up')}",
        f"policy.scores={twice}",
        output_dir=tmp_path / "out",
    )
    assert (result["gates"]["tasks"]["inconclusive"], figures(result)) == (True, (20, 0.35, 0.3, 1, 0))
    assert "add_up doc_id 19" in (tmp_path / "out/report.html").read_text()


def test_every_filter_must_pass_unless_one_is_chosen(tmp_path):
    right = [each | {"exact_match": 1.0} for each in samples("add_up")]
    ruined = [each | {"exact_match": each["filter"] == "whole"} for each in right]
    sides = written(tmp_path / "a.jsonl", right), written(tmp_path / "b.jsonl", ruined)
    result = judge(*sides)
    assert (result["verdict"], result["gates"]["tasks"]["label"]) == ("reject", "exact_match,digits")
    assert judge(*sides, gate__tasks__filter="whole")["verdict"] == "promote"
    with pytest.raises(InputError, match="one of: whole, digits"):
        judge(*sides, gate__tasks__filter="strict")


def test_a_folder_pairs_its_files_by_task_and_holds_one_run(tmp_path):
    def name(task, day=1):
        return f"samples_{task}_2026-01-0{day}T00-00-00.1.jsonl"

    for side, day in (("a", 1), ("b", 2)):
        (tmp_path / side / "model").mkdir(parents=True)
        for task, value in (("easy", 1), ("hard", 0)):
            written(
                tmp_path / side / "model" / name(task, day), [e | {"acc": value} for e in samples("pick_sum")]
            )
    assert figures(judge(tmp_path / "a", tmp_path / "b", gate__tasks__metric="acc")) == (40, 0.5, 0.5, 0, 0)
    with pytest.raises(InputError, match="other documents"):
        judge(
            tmp_path / "a/model" / name("easy"),
            tmp_path / "a/model" / name("hard"),
            gate__tasks__metric="acc",
        )
    with pytest.raises(InputError, match="two runs of one task"):
        judge(tmp_path, tmp_path / "b", gate__tasks__metric="acc")


def test_sides_that_got_other_prompts_are_rejected_until_that_is_allowed(tmp_path):
    records = samples("add_up")
    records[3]["arguments"]["gen_args_0"]["arg_1"]["max_gen_toks"] = 500
    sides = log("original", "add_up"), written(tmp_path / "b.jsonl", records)
    assert "gate.allow=[logged_requests]" in judge(*sides)["summary"]
    assert judge(*sides)["verdict"] == "reject"
    assert judge(*sides, gate__allow=["logged_requests"])["verdict"] == "promote"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda first: [], "only baseline.scores has 1 sample, such as add_up doc_id 0"),
        (lambda first: [first, first | {"doc_id": 99}], "only policy.scores has 1 sample"),
        (lambda first: [first | {"doc_hash": "other"}], "other documents"),
        (lambda first: [first | {"target": "other"}], "other documents"),
        (lambda first: [first, first | {"exact_match": 1}], "again, and differently"),
        (lambda first: [first | {"exact_match": 0.5}], "exact_match is 0.5"),
        (lambda first: [first | {"exact_match": float("nan")}], "exact_match is nan"),
        (lambda first: [first | {"exact_match": None}], "neither 0 nor 1"),
        (lambda first: [first | {"exact_match": ["an answer", "another"]}], "neither 0 nor 1"),
        (lambda first: [first | {"metrics": ["f1"], "f1": 1}], "by f1 on the other"),
        (lambda first: [first | {"metrics": ["exact_match", "f1"]}], "as in gate.tasks.metric=exact_match"),
        (lambda first: [{"results": {}}], "line 1 has no whole number as its doc_id"),
    ],
)
def test_samples_that_cannot_be_paired_as_right_or_wrong_are_refused(tmp_path, change, message):
    first, *rest = samples("add_up")
    with pytest.raises(InputError, match=message):
        judge(log("original", "add_up"), written(tmp_path / "b.jsonl", [*change(first), *rest]))


@pytest.mark.parametrize(("size", "message"), [(0, "holds no samples"), (900, "line 2 is no whole line")])
def test_a_file_that_was_cut_is_refused(tmp_path, size, message):
    (cut := tmp_path / "b.jsonl").write_bytes(log("q4", "add_up").read_bytes()[:size])
    with pytest.raises(InputError, match=message):
        judge(log("original", "add_up"), cut)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"baseline__scores": None}, "only with other logged samples"),
        ({"policy__scores": "missing.jsonl"}, "policy.scores=missing.jsonl cannot be read"),
        ({"policy__server__url": "http://127.0.0.1:9"}, "Remove the rest of policy"),
        ({"mode": "trace"}, "with gate=tasks and mode=gate"),
        ({"prompts__limit": 5}, "bring their own prompts"),
        ({"gate__tasks__scorer": "exact"}, "scored already"),
    ],
)
def test_settings_that_do_not_fit_logged_samples_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        judge(log("original", "add_up"), log("q4", "add_up"), **overrides)
