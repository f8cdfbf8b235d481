"""Summaries of runs that lack a clear verdict, or some of the figures."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from report.samples import gate_result, trace_result
from support.tiny import write_checkpoint

from gates.cli import main
from gates.report import print_run, write_run, write_summary
from gates.results.result import NamedResult

WRITTEN_BY_0_1 = Path(__file__).parents[1] / "stored/0.1"


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.slow
def test_an_inconclusive_run_and_a_rejection_before_loading(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "short"):
        write_checkpoint(tmp_path / name, num_hidden_layers=1)
    config = json.loads(Path("short/config.json").read_text())
    Path("short/generation_config.json").write_text(
        json.dumps({"eos_token_id": config["eos_token_id"], "repetition_penalty": 1.5})
    )
    run = ["model.path=model", "prompts.texts=[One]", "generation.max_new_tokens=4", "device=cpu"]
    run += ["gate.throughput.enabled=false"]
    assert main([*run, "policy=lossless", "gate=release", "expect=reject", "hydra.run.dir=unsure"]) == 1
    assert main([*run, "policy.checkpoint=short", "hydra.run.dir=early"]) == 1
    for cells, word in ((["unsure"], "INCONCLUSIVE"), (["unsure", "early"], "REJECT")):
        capsys.readouterr()
        assert main(["merge", *cells, "--output", "merged"]) == 1
        assert capsys.readouterr().out.splitlines()[-2].startswith(word)
    unsure, early = rows(Path("merged/summary.csv"))
    assert (unsure["verdict"], unsure["exit_code"], early["verdict"]) == ("inconclusive", "1", "reject")
    assert int(unsure["prompts_needed"]) > 1
    assert early["mean_kl"] == early["peak_bytes"] == early["weight_bytes_in_format"] == ""
    assert Path("merged/summary.md").read_text().count("never") == 1
    failures = ElementTree.parse("merged/junit.xml").iter("failure")
    assert [failure.get("type").split()[0] for failure in failures] == ["INCONCLUSIVE", "REJECT"]


@pytest.mark.slow
def test_a_server_has_a_bound_and_no_memory(tmp_path):
    served, local = gate_result(gate="quality", mean_kl=0.0125), gate_result()
    served["gates"]["quality"]["top_k"] = 20
    check = served["gates"]["throughput"]
    unseen = dict.fromkeys(check["baseline"]) | {"peak_measured": False}
    check |= {"baseline": unseen, "candidate": unseen}
    check["timings"] = [each | {"latency_seconds": 0.5, "latency_spread": 0.1} for each in check["timings"]]
    local["gates"]["throughput"]["candidate"]["weight_bytes_in_format"] = 5 * 2**20
    jobs = [NamedResult(name, tmp_path / name, each) for name, each in (("served", served), ("local", local))]
    for job in jobs:
        write_run(job.result, job.folder)
    write_summary(jobs, tmp_path)
    found = [(row["kl_top_k"], row["weight_bytes_in_format"]) for row in rows(tmp_path / "summary.csv")]
    assert found == [("20", ""), ("", str(5 * 2**20))]
    assert all(words in (tmp_path / "summary.md").read_text() for words in ("≥ 0.0125", "5.0 MiB"))
    assert rows(tmp_path / "served/throughput.csv")[0]["latency_seconds"] == "0.5"
    for now, then in (
        ("served/throughput.csv", "promoted/throughput.csv"),
        ("local/throughput.csv", "promoted/throughput.csv"),
        ("summary.csv", "sweep/summary.csv"),
    ):
        assert (tmp_path / now).read_text().startswith((WRITTEN_BY_0_1 / then).read_text().splitlines()[0])


def test_junit_has_skipped_only_where_jenkins_allows_it(tmp_path):
    write_run(trace_result(aligned=True), tmp_path)
    root = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert set(root.attrib) <= {"name", "time", "tests", "failures", "errors"}
    assert root.find("testsuite").get("skipped") == "1"


def test_a_check_without_a_section_of_its_own_shows_everywhere(tmp_path, capsys):
    result = gate_result(prompts=1) | {"verdict": "reject"}
    differences = [
        {"name": "tone", "summary": "It is curt.", "command": "curl -d @body.json"},
        {"name": "pace", "summary": "It is slow."},
    ]
    result["gates"]["manners"] = {"passed": False, "decides": True, "summary": "Two things differ."}
    result["gates"]["manners"] |= {"differences": differences, "allowed": ["pace"]}
    write_run(result, tmp_path / "run")
    write_summary([NamedResult("run", tmp_path / "run", result)], tmp_path)
    print_run(result)
    texts = [(tmp_path / "run" / name).read_text() for name in ("summary.md", "report.html", "junit.xml")]
    for text in (*texts, capsys.readouterr().out):
        assert all(words in text for words in ("manners", "Two things differ", "It is curt", "allowing pace"))
    assert "curl -d @body.json" in texts[0]
    assert "manners=FAIL" in rows(tmp_path / "summary.csv")[0]["checks"].split()

    result["gates"]["manners"] |= {"inconclusive": True, "prompts_needed": 70}
    write_summary([NamedResult("run", tmp_path / "run", result)], tmp_path)
    (row,) = rows(tmp_path / "summary.csv")
    assert (row["verdict"], row["prompts_needed"]) == ("inconclusive", "70")
