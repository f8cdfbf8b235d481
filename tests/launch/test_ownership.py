"""No command replaces or deletes a file that gates did not write, or an input of its own."""

import json
import os
import shutil
from pathlib import Path

import pytest

from gates import report
from gates.cli import main
from gates.common.files import write_atomically, write_private
from gates.report import ownership

STORED = Path(__file__).parents[1] / "stored"
THEIRS = {
    "junit.xml": '<?xml version="1.0"?>\n<testsuites name="gates"><testcase classname="a"/></testsuites>',
    "summary.md": "## Tests\n\n**PASS**: 3 of 3\n",
    "report.html": "<!DOCTYPE html><title>REJECTED requests</title>",
    "result.json": '{"schema_version": 1, "verdict": "pass"}',
    "result.public.json": "{}",
    "summary.csv": "job,seconds\n",
    "throughput.csv": "",
    "sweep.json": '{"jobs": []}',
    "search_policy.yaml": "head: row_fp8\n",
    "search.svg": "<svg/>",
    "job.log": "started\n",
    ".resume.json": "{}",
    ".lock": "1234",
    ".hydra/config.yaml": "rate: 0.1\n",
    ".hydra/hydra.yaml": "hydra:\n  job:\n    name: train\n",
    "private/notes-0123456789ab.json": "{}",
}


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(THEIRS[name])
    return lambda: all((folder / name).read_text() == THEIRS[name] for name in names)


def verdict(folder):
    return json.loads((folder / "result.json").read_text())["verdict"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "polcy=lossless hydra.run.dir=out",
        "policy=lossless hydra.run.dir=out",
        "mode=search hydra.run.dir=out",
        "-m policy=lossless hydra.sweep.dir=out",
        "-m policy=lossless hydra.sweep.dir=. hydra.sweep.subdir=out",
        "merge cell --output out",
        "merge cell --output out --count two",
    ],
)
def test_a_folder_full_of_other_files_is_refused_and_kept(command):
    intact = plant(Path("out"), *THEIRS)
    assert main(command.split()) == 2
    assert intact()


def test_the_earlier_promotion_goes_and_the_other_tools_report_stays(cells, capsys):
    folder = shutil.copytree(cells / "promoted", Path("out"))
    intact = plant(folder, "junit.xml")
    assert main(["hydra.run.dir=out"]) == 2
    assert "junit.xml" in capsys.readouterr().err
    assert (intact(), verdict(folder)) == (True, "error")


@pytest.mark.slow
def test_files_that_are_not_in_the_way_stop_nothing(script):
    script("promoted", "promoted")
    names = ["summary.csv", "search_policy.yaml", ".lock", *(name for name in THEIRS if "/" in name)]
    intact = plant(Path("out"), *names)
    body = write_private(Path("out"), "request.json", "{}")
    assert main(["device=cpu", "hydra.run.dir=out"]) == 0
    assert (intact(), body.exists()) == (True, False)
    Path("config.yaml").write_text("mine")
    assert main(["device=cpu", "hydra.run.dir=.", "hydra.output_subdir=."]) == 0
    assert Path("config.yaml").read_text() == "mine"


def test_a_file_that_appears_during_the_run_is_kept(script, cells):
    planted = []
    result = json.loads((cells / "promoted/result.json").read_text())
    script(lambda: planted.append(plant(Path("out"), "junit.xml")) or result)
    assert main(["device=cpu", "hydra.run.dir=out"]) == 2
    assert (planted[0](), verdict(Path("out"))) == (True, "error")


def test_a_link_is_never_ours(cells):
    Path("out").mkdir()
    Path("out/junit.xml").symlink_to(cells / "promoted/junit.xml")
    assert main(["hydra.run.dir=out"]) == 2
    assert Path("out/junit.xml").is_symlink()
    Path("link").symlink_to("target")
    write_atomically(Path("link"), "new")
    assert (Path("link").is_symlink(), Path("target").read_text()) == (True, "new")


def test_the_files_of_earlier_releases_are_ours():
    names = {*report.files_of("search"), *report.SUMMARY_FILES, ownership.MANIFEST}
    files = [path for path in STORED.rglob("*") if path.name in names]
    assert len(files) > 20
    assert [path for path in files if not ownership.is_ours(path)] == []


@pytest.mark.slow
def test_a_search_keeps_a_policy_that_was_edited():
    result = json.loads((STORED / "0.2/search/result.json").read_text())
    report.write_run(result, Path("out"))
    assert ownership.foreign(Path("out"), report.files_of("search")) == []
    policy = Path("out/search_policy.yaml")
    policy.write_text(edited := policy.read_text().replace("kernels: invariant", "kernels: vendor"))
    assert main(["mode=search", "hydra.run.dir=out"]) == 2
    assert policy.read_text() == edited


SERVERS = "baseline.server.url=http://127.0.0.1:9 policy.server.url=http://127.0.0.1:9"
RECORDED = "baseline.recording=kept.json policy.server.url=http://127.0.0.1:9"


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        *(f"{RECORDED} policy.server.record={name}" for name in ("kept.json", "~/kept.json", "soft", "hard")),
        f"{RECORDED} policy.server.record=here/new/../kept.json",
        "prompts.file=kept.json gate.save_baseline_tokens=./kept.json",
        f"{SERVERS} baseline.server.record=new.json policy.server.record=here/new.json",
        f"{SERVERS} baseline.server.record=new.json gate.save_baseline_tokens=new.json",
        "gate.save_baseline_tokens=out/result.json",
        f"-m {SERVERS} policy.server.model=a,b policy.server.record=new.json",
        "-m generation.max_new_tokens=4,8 gate.save_baseline_tokens=new.json",
    ],
)
def test_an_output_is_no_other_file_of_the_run(command, script, monkeypatch, capsys):
    script()  # nothing runs, so nothing connects
    monkeypatch.setenv("HOME", str(Path.cwd()))
    shutil.copy(STORED / "0.2/recording.json", "kept.json")
    Path("soft").symlink_to("kept.json")
    Path("here").symlink_to(".")
    os.link("kept.json", "hard")
    assert main([*command.split(), "hydra.run.dir=out"]) == 2
    assert "a file of its own" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        f"{RECORDED} +file=new.json policy.server.record=${{file}}",
        "-m policy=bf16,lossless gate.save_baseline_tokens=new.json",
    ],
)
def test_outputs_that_cost_nothing_are_written(command, script):
    script("promoted", "promoted")
    shutil.copy(STORED / "0.2/recording.json", "kept.json")
    shutil.copy(STORED / "0.2/recording.json", "new.json")
    assert main([*command.split(), "device=cpu", "hydra.run.dir=out"]) == 0


@pytest.mark.slow
def test_a_typo_costs_no_result_that_could_be_resumed(quick):
    command = ["-m", *quick, "hydra.sweep.dir=out", "resume=true"]
    assert (main(command), main([*command, "polcy=bf16"]), main(command)) == (0, 2, 0)
    assert "Resumed" in Path("out/0/summary.md").read_text()
    assert not list(Path("out").rglob(ownership.RESUME_RESULT))
