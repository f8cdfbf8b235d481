"""Sweeps on the Slurm that tests/slurm.sh starts, and never on a cluster that happens to be there."""

import os
import signal
import subprocess

import psutil
import pytest

from gates.cli import main

pytestmark = pytest.mark.skipif(
    "GATES_TEST_SLURM" not in os.environ, reason="needs a running Slurm: see tests/slurm.sh"
)


def unfinished():
    command = ["squeue", "--noheader", "--states=PENDING,RUNNING"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def cancel(process):
    """The whole Slurm job goes, as when its node fails, so that nothing in it can report."""
    subprocess.run(["scancel", "--signal=KILL", "--full", process.environ()["SLURM_JOB_ID"]], check=True)


@pytest.mark.slow
def test_killed_jobs_cost_no_other(quick, mixed, verdicts, when_running, tmp_path):
    when_running(tmp_path / "sweep/0", cancel)
    when_running(tmp_path / "sweep/1", psutil.Process.kill)
    assert main([*quick, *mixed("bf16", "bf16"), "hydra/launcher=slurm"]) == 3
    assert verdicts(tmp_path / "sweep") == ["fault", "fault", "promote", "reject", "input"]


@pytest.mark.slow
def test_a_whole_sweep_exits_with_its_verdict(quick, verdicts, tmp_path):
    assert main([*quick, "-m", "hydra/launcher=slurm", f"hydra.sweep.dir={tmp_path}"]) == 0
    assert verdicts(tmp_path) == ["promote"]


@pytest.mark.slow
def test_ctrl_c_cancels_the_jobs(quick, mixed, verdicts, when_running, tmp_path):
    when_running(tmp_path / "sweep/0", lambda _: os.kill(os.getpid(), signal.SIGINT))
    assert main([*quick, *mixed("bf16"), "hydra/launcher=slurm"]) == 3
    assert verdicts(tmp_path / "sweep") == ["fault"] * 4
    assert not unfinished()


@pytest.mark.slow
def test_an_unknown_partition_is_bad_input(verdicts, tmp_path):
    assert (
        main(["-m", "hydra/launcher=slurm", "hydra.launcher.partition=none1", f"hydra.sweep.dir={tmp_path}"])
        == 2
    )
    assert "partition" in (tmp_path / "0/result.json").read_text()
