"""`gates.run`."""

import importlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from launch import hydra_app
from launch.hydra_app import global_state

import gates


@pytest.mark.slow
def test_it_returns_what_the_command_line_writes(quick, cells, tmp_path):
    folder = tmp_path / "it's ${a}, b"
    result = gates.run(*quick, "policy=nvfp4_all", output_dir=folder)
    assert result == json.loads((folder / "result.json").read_text())
    written = json.loads((cells / "rejected/result.json").read_text())
    assert all(result[key] == written[key] for key in ("verdict", "config", "prompts", "explanation"))
    assert (folder / "junit.xml").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("cells")
def test_calls_leave_nothing_behind_and_do_not_disturb_each_other(quick, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    before = global_state()
    first = gates.run(*quick, "policy=lossless")
    noisy = ["hydra.verbose=true", "hydra/job_logging=default", "+hydra.job.env_set.A=b"]
    second = gates.run(*quick, "policy=nvfp4_all", "+where=http://me:hunter2@127.0.0.1:9", *noisy)
    with ThreadPoolExecutor() as threads:
        again = list(
            threads.map(lambda name: gates.run(*quick, name), ["policy=lossless", "policy=nvfp4_all"])
        )
    assert [each["verdict"] for each in (first, second, *again)] == ["promote", "reject"] * 2
    assert (again[0]["config"], again[0]["prompts"]) == (first["config"], first["prompts"])
    assert global_state() == before
    assert (list(tmp_path.iterdir()), capsys.readouterr().out) == ([], "")


@pytest.mark.slow
def test_the_callers_torch_modes_change_nothing(quick):
    overrides = [*quick, "policy=nvfp4_all", "gate=quality", "gate.cache_baseline=false"]
    plain = gates.run(*overrides)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"), torch.device("meta"), torch.inference_mode():
            before = global_state()
            assert gates.run(*overrides)["gates"] == plain["gates"]
            assert global_state() == before
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.slow
def test_inside_another_hydra_app(quick, tmp_path):
    command = [sys.executable, hydra_app.__file__, f"overrides={quick}", f"hydra.run.dir={tmp_path}"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("promote\npolicy=theirs is not known")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["polcy=lossless"], "Did you mean policy"),
        (["policy.head=fp7"], "fp7"),
        (["-m", "policy=bf16,lossless"], "in a loop"),
        (["--version"], "run nothing"),
        (["hydra.run.dir=elsewhere"], "output_dir"),
        ([["policy=lossless"]], "string of its own"),
    ],
)
def test_bad_input_raises(overrides, words):
    with pytest.raises(gates.InputError, match=words):
        gates.run(*overrides)


@pytest.mark.slow
@pytest.mark.parametrize("override", ["polcy=lossless", "policy.head=fp7"])
def test_bad_input_replaces_the_earlier_result(script, tmp_path, override):
    script("promoted")
    gates.run("device=cpu", output_dir=tmp_path)
    with pytest.raises(gates.InputError):
        gates.run(override, output_dir=tmp_path)
    assert json.loads((tmp_path / "result.json").read_text())["verdict"] == "error"


@pytest.mark.slow
def test_a_fault_is_a_result_and_ctrl_c_reaches_the_caller(script):
    script(ZeroDivisionError("a bug"), KeyboardInterrupt())
    result = gates.run("device=cpu")
    assert (result["verdict"], result["error"]["kind"]) == ("error", "fault")
    with pytest.raises(KeyboardInterrupt):
        gates.run("device=cpu")


def test_a_folder_of_the_users_configs(script, tmp_path):
    script("promoted")
    (tmp_path / "policy").mkdir()
    (tmp_path / "policy/mine.yaml").write_text("head: row_fp8")
    result = gates.run(f"--config-dir={tmp_path}", "policy=mine", "device=cpu")
    assert result["config"]["policy"]["head"] == "row_fp8"


@pytest.mark.slow
def test_a_format_that_was_edited_and_reloaded_is_judged_anew(quick, tmp_path, monkeypatch):
    source = (Path(__file__).parents[2] / "examples/int6.py").read_text()
    (tmp_path / "edited.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    overrides = [*quick, "policy.weights.down=edited.Int6", "gate=quality"]
    healthy = gates.run(*overrides)["gates"]["quality"]["mean_kl"]
    (tmp_path / "edited.py").write_text(source.replace("return ((codes", "return -((codes"))
    importlib.reload(sys.modules["edited"])
    assert gates.run(*overrides)["gates"]["quality"]["mean_kl"] > 10 * healthy
