"""A single run's exit code and folder."""

import csv
import errno
import json
import shutil
import signal
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest
import torch
from omegaconf.basecontainer import BaseContainer

from gates import report
from gates.cli import main
from gates.common.errors import InputError
from gates.launch import folders

FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def reused(cells, tmp_path):
    """A folder that holds an earlier promotion."""
    return Path(shutil.copytree(cells / "promoted", tmp_path / "run"))


def run(folder, *overrides):
    return main(["device=cpu", f"hydra.run.dir={folder}", *overrides])


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


def test_real_runs_record_their_verdicts(cells):
    promoted, rejected = result_in(cells / "promoted"), result_in(cells / "rejected")
    assert (promoted["verdict"], promoted["config"]["policy"]["name"]) == ("promote", "lossless")
    assert rejected["verdict"] == "reject"
    assert all("policy=nvfp4_all" in step["command"] for step in rejected["explanation"]["next_steps"])


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_the_default_folder(script, tmp_path, monkeypatch, flags):
    script("promoted")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(BaseContainer._resolvers, "unique", raising=False)  # as in a new process
    assert main([*flags, "device=cpu"]) == 0
    assert len(list(tmp_path.glob("outputs/*/*/summary.md"))) == 1


@pytest.mark.slow
def test_a_prompt_reaches_the_model_as_typed(quick, tmp_path):
    folder = tmp_path / "résumé (1) it's"
    assert run(folder, *quick, "prompts.file=null", "prompts.texts=['${oc.env:HOME} ${']", "policy=bf16") == 0
    assert "${oc.env:HOME} ${" in result_in(folder)["prompts"][0]["text"]
    assert [entry.name for entry in tmp_path.iterdir()] == [folder.name]


def allocate_too_much():
    torch.empty(2**60, dtype=torch.uint8)


def caused_by(cause):
    error = InputError("Cannot download the model.")
    error.__cause__ = cause
    return error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fate", "code", "words"),
    [
        (InputError("The prompt 'out of memory' is too long."), 2, "is too long"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB."), 3, "generation.batch_size"),
        (allocate_too_much, 3, "generation.batch_size"),
        (MemoryError("It needs 9 GiB. Use less."), 3, "Out of memory. It needs 9 GiB. Use less."),
        (FULL, 3, "GATES_CACHE_DIR"),
        (caused_by(FULL), 3, "GATES_CACHE_DIR"),
        (SystemExit(0), 3, "SystemExit"),
        (ZeroDivisionError("a bug"), 3, "a bug"),
        (lambda: signal.raise_signal(signal.SIGTERM), 3, "SIGTERM"),
    ],
)
def test_an_error_replaces_the_earlier_result(script, reused, capsys, fate, code, words):
    script(fate)
    assert run(reused) == code
    result, shown = result_in(reused), "".join(capsys.readouterr())
    assert result["verdict"] == "error"
    assert words in result["summary"]
    assert words in shown
    assert ("traceback" in result["error"]) == isinstance(fate, SystemExit | ZeroDivisionError)
    assert code == 3 or "Traceback" not in shown
    assert "<error" in (reused / "junit.xml").read_text()
    assert not (reused / "throughput.csv").exists()


def test_nothing_stale_is_there_while_the_job_runs(script, reused):
    left = []
    script(lambda: left.extend(name for name in report.RUN_FILES if (reused / name).exists()) or 1 / 0)
    assert run(reused) == 3
    assert "ZeroDivisionError" in result_in(reused)["summary"]
    assert left == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "override",
    ["policy=losless", "--config-dir=nowhere", "gate.tie_margin=nan", "--quiet", "--cfg=jbo", "-cd"],
)
def test_a_bad_config_replaces_the_earlier_result(reused, override):
    assert run(reused, override) == 2
    assert result_in(reused)["error"]["kind"] == "input"
    assert "<error" in (reused / "junit.xml").read_text()


@pytest.mark.parametrize(
    "arguments",
    [
        "-cn nightly polcy=lossless",
        "-cn nightly policy=losless -m",
        "--quiet -cn nightly",
        "-cn broken",
        "+experiment=nightly gate.tie_margn=1",
        "+experiment=broken",
        "hydra.run.dir=${policy.name} policy.name=run policy.haed=row_fp8",
        "-m hydra.run.dir=run policy=losless",
        "--multirn hydra.sweep.dir=run",
    ],
)
@pytest.mark.slow
def test_a_bad_config_replaces_the_result_wherever_its_folder_is_named(reused, monkeypatch, arguments):
    monkeypatch.chdir(reused.parent)
    Path("conf/experiment").mkdir(parents=True)
    for name, policy in (("nightly", "lossless"), ("broken", "losless")):
        rest = f"_self_, override /policy: {policy}]\nhydra: {{run: {{dir: run}}}}"
        Path(f"conf/{name}.yaml").write_text(f"defaults: [config, {rest}")
        Path(f"conf/experiment/{name}.yaml").write_text(f"# @package _global_\ndefaults: [{rest}")
    assert main(["-cd", "conf", *arguments.split()]) == 2
    assert result_in(reused)["error"]["kind"] == "input"
    assert main(["merge", "run", "--output", "merged"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["policy=losless", "polcy=lossless", "--cfg job policy=losless"])
def test_a_bad_config_costs_no_other_cell_its_result(reused, arguments):
    other = reused.rename(reused.with_name("bf16"))
    assert run(other.with_name("${policy.name}"), *arguments.split()) == 2
    assert result_in(other)["verdict"] == "promote"


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["-m hydra.run.dir=", "hydra.sweep.dir="])
def test_either_key_names_the_folder(script, reused, arguments):
    script("rejected")
    *flags, key = arguments.split()
    assert main([*flags, "device=cpu", f"{key}{reused}"]) == 1
    assert main(["merge", str(reused), "--output", str(reused.with_name("merged"))]) == 1


def test_a_merge_that_cannot_start_leaves_no_earlier_summary(reused):
    arguments = ["merge", str(reused), "--output", str(reused.with_name("merged"))]
    assert main(arguments) == 0
    assert main([*arguments, "--count", "two"]) == 2
    assert not reused.with_name("merged").joinpath("junit.xml").exists()


@pytest.mark.slow
def test_merged_runs_show_their_dates_and_commits(script, tmp_path, monkeypatch):
    def git(*words):
        return subprocess.check_output(
            ["git", "-c", "user.name=a", "-c", "user.email=a@b", *words], text=True
        )

    monkeypatch.chdir(tmp_path)
    script("promoted", "promoted")
    git("init", "--quiet")
    commits, start = [], datetime.now(UTC).replace(microsecond=0)
    for name in "ab":
        git("commit", "--quiet", "--allow-empty", "--message", name)
        commits.append(git("rev-parse", "HEAD").strip())
        assert run(name, f"+build={name}") == 0
    assert main(["merge", "a", "b", "--output", "merged"]) == 0
    rows = list(csv.DictReader(Path("merged/summary.csv").read_text().splitlines()))
    assert [row["commit"] for row in rows] == commits
    assert json.loads(rows[1]["labels"]) == {"build": "b"}
    assert start <= datetime.fromisoformat(rows[0]["date"]) <= datetime.now(UTC)
    assert all(commit[:7] in Path("merged/summary.md").read_text() for commit in commits)


@pytest.mark.slow
def test_a_gpu_that_torch_cannot_use_is_named(script, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A100, 470.57'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    script("promoted", "promoted")
    for device, code in (("auto", 2), ("cpu", 0), ("cuda", 2)):
        assert run(tmp_path / "run", f"device={device}") == code
        assert ("NVIDIA A100" in (tmp_path / "run/summary.md").read_text()) == (code == 2)
    servers = [f"{side}.server.url=http://127.0.0.1:8000" for side in ("baseline", "policy")]
    assert run(tmp_path / "run", "device=auto", *servers) == 0


def test_a_disk_that_fills_at_the_end_leaves_no_verdict(script, reused, monkeypatch, capsys):
    write_bytes = Path.write_bytes

    def fill_at_the_result(path, content):
        write_bytes(path, content[:20] if "result.json" in path.name else content)
        if "result.json" in path.name:
            raise FULL

    script("promoted")
    monkeypatch.setattr(Path, "write_bytes", fill_at_the_result)
    assert run(reused) == 3
    assert "The disk is full" in "".join(capsys.readouterr())
    assert {entry.name for entry in reused.iterdir()} <= {".hydra", ".gates.lock", ".resume.json"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fate", "code"), [("rejected", 0), ("promoted", 1), (InputError("bad"), 2), (RuntimeError("bug"), 3)]
)
def test_only_a_rejection_satisfies_expect_reject(script, tmp_path, fate, code):
    script(fate)
    assert run(tmp_path, "expect=reject") == code
    assert result_in(tmp_path)["verdict"] == {0: "reject", 1: "promote"}.get(code, "error")
    assert main(["merge", str(tmp_path), "--output", str(tmp_path / "merged")]) == code


def test_a_folder_in_use_is_left_alone(reused, capsys):
    with folders.claimed(reused):
        assert run(reused) == 2
    assert "Another run" in capsys.readouterr().err
    assert result_in(reused)["verdict"] == "promote"


def test_a_folder_that_cannot_be_made(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert run(tmp_path / "file/run") == 2
    assert "hydra.run.dir" in capsys.readouterr().err
