"""Sweeps whose jobs run at once on this machine."""

import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch

from gates.cli import main
from gates.config.app import App
from gates.launch import drive
from gates.launch.gpus import GpuPool, visible_gpus
from gates.results.result import exit_code
from gates.settings.run import Settings
from gates.settings.side import SideSettings


@pytest.fixture
def joblib():
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    return ["hydra/launcher=gpus", "hydra.launcher.n_jobs=2"]


@pytest.mark.slow
def test_a_killed_job_costs_no_other(joblib, quick, mixed, verdicts, when_running, tmp_path):
    when_running(tmp_path / "sweep/0", psutil.Process.kill)
    assert main([*quick, *mixed("bf16"), *joblib]) == 3
    assert verdicts(tmp_path / "sweep") == ["fault", "promote", "reject", "input"]
    assert "SIGKILL" in (tmp_path / "sweep/0/result.json").read_text()


@pytest.mark.slow
def test_sigterm_ends_the_jobs(joblib, quick, mixed, verdicts, when_running, tmp_path):
    jobs = []
    when_running(tmp_path / "sweep/1", lambda job: jobs.append(job) or os.kill(os.getpid(), signal.SIGTERM))
    assert main([*quick, *mixed("misconfigured"), "hydra/launcher=gpus"]) == 3
    assert verdicts(tmp_path / "sweep") == ["input", "fault", "fault", "fault"]
    assert not jobs[0].is_running() or jobs[0].status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_a_job_ends_with_the_process_that_started_it(quick, tmp_path):
    (task,) = App().plan([*quick, f"hydra.run.dir={tmp_path}"], multirun=False).tasks
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "gates.launch.child"]
    assert subprocess.run(command, input=pickle.dumps(task), env=environment).returncode == 3
    assert not (tmp_path / "result.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "gpus", "workers"), [("gpus", "abc", 3), ("joblib", "", 1)])
def test_as_many_workers_as_gpus(joblib, tmp_path, monkeypatch, name, gpus, workers):
    monkeypatch.setattr(drive, "visible_gpus", lambda: list(gpus))
    plan = App().plan([f"hydra/launcher={name}", f"hydra.sweep.dir={tmp_path}"], multirun=True)
    asked = []
    (job,) = drive.drive(replace(plan, launch=lambda job, workers: asked.append(workers)))
    assert exit_code(job.result) == 3
    assert asked == [workers]


def test_gpus_keep_the_users_names(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-abc")
    assert visible_gpus() == ["5", "GPU-abc"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert visible_gpus() == ["0", "1"]


def test_no_two_jobs_share_a_gpu(tmp_path):
    pool = GpuPool(["5", "7"], tmp_path)

    def lease(settings):
        with pool.lease(settings) as gpus:
            return gpus

    with ThreadPoolExecutor() as threads, pool.lease(Settings()) as first:
        with pool.lease(Settings(device="cuda")) as second:
            assert (first, second, lease(Settings(device="cpu"))) == ("5", "7", "")
            waiting = threads.submit(lease, Settings())
            named = threads.submit(lease, Settings(device="cpu", policy=SideSettings(device="cuda:1")))
            with pytest.raises(TimeoutError):
                waiting.result(0.2)
            assert not named.done()
        assert (waiting.result(), named.result()) == ("7", "5,7")
