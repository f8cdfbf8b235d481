"""Sweeps under the basic launcher."""

import json
import shutil
import signal
import weakref

import pytest
import torch
from support.tiny import write_checkpoint

from gates.cli import main
from gates.common.errors import InputError
from gates.config.app import App
from gates.launch import drive
from gates.launch import modes as runner
from gates.sides import provenance

THREE = ["-m", "device=cpu", "policy=bf16,lossless,nvfp4_all"]


@pytest.mark.slow
def test_every_job_is_reported_and_the_highest_code_wins(quick, mixed, verdicts, tmp_path, capsys):
    assert main([*quick, *mixed()]) == 2
    assert verdicts(tmp_path / "sweep") == ["promote", "reject", "input"]
    assert "nvfp4_all" in capsys.readouterr().out
    assert "misconfigured" in (tmp_path / "sweep/summary.md").read_text()


@pytest.mark.slow
def test_a_crash_costs_no_other_job_and_keeps_nothing_alive(script, verdicts, tmp_path):
    held = []

    def crash():
        weights = torch.zeros(1)
        held.append(weakref.ref(weights))
        raise SystemExit(0)

    def see_what_is_alive():
        raise RuntimeError(f"alive: {held[0]()}")

    script(crash, see_what_is_alive, "promoted")
    assert main([*THREE, f"hydra.sweep.dir={tmp_path}"]) == 3
    assert verdicts(tmp_path) == ["fault", "fault", "promote"]
    assert "alive: None" in (tmp_path / "1/result.json").read_text()


@pytest.mark.slow
def test_jobs_after_a_broken_cuda_context_get_their_own_process(script, verdicts, tmp_path, monkeypatch):
    remaining = script(RuntimeError("an illegal memory access"))
    monkeypatch.setattr(drive, "free_gpus", lambda: bool(remaining))
    assert main(["-m", "device=cpu", "policy.head=bf16,fp7", f"hydra.sweep.dir={tmp_path}"]) == 3
    assert verdicts(tmp_path) == ["fault", "input"]
    assert "fp7" in (tmp_path / "1/job.log").read_text()


def swallow_ctrl_c():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        raise ImportError("as from a C extension") from None


@pytest.mark.parametrize("stop", [lambda: signal.raise_signal(signal.SIGTERM), swallow_ctrl_c])
@pytest.mark.slow
def test_a_signal_keeps_what_has_finished_and_nothing_older(script, verdicts, tmp_path, stop):
    script(*["promoted"] * 4, stop)
    assert main([*THREE, f"hydra.sweep.dir={tmp_path}"]) == 0
    assert main([*THREE, f"hydra.sweep.dir={tmp_path}"]) == 3
    assert verdicts(tmp_path) == ["promote", "fault", "fault"]
    assert "Stopped by SIG" in (tmp_path / "2/result.json").read_text()


@pytest.mark.slow
def test_a_smaller_sweep_leaves_no_result_of_a_larger_one(script, verdicts, tmp_path):
    script("promoted", "promoted", "promoted", "rejected")
    assert main([*THREE, f"hydra.sweep.dir={tmp_path}"]) == 0
    assert main(["-m", "device=cpu", f"hydra.sweep.dir={tmp_path}"]) == 1
    assert verdicts(tmp_path) == ["reject"]
    assert list(tmp_path.glob("*/result.json")) == [tmp_path / "0/result.json"]


@pytest.mark.slow
def test_another_runs_result_does_not_count(script, cells, verdicts, tmp_path):
    def overwrite_the_first():
        shutil.copy(cells / "promoted/result.json", tmp_path / "0")
        raise InputError("bad")

    script("rejected", overwrite_the_first)
    assert main(["-m", "device=cpu", "policy=nvfp4_all,bf16", f"hydra.sweep.dir={tmp_path}"]) == 3
    assert verdicts(tmp_path) == ["fault", "input"]


@pytest.mark.slow
def test_a_damaged_result_is_a_fault_that_says_why(script, verdicts, tmp_path):
    def damage_the_first():
        path = tmp_path / "0/result.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"prompts": [7]}))
        raise InputError("bad")

    script("promoted", damage_the_first)
    assert main(["-m", "device=cpu", "policy=lossless,bf16", f"hydra.sweep.dir={tmp_path}"]) == 3
    assert verdicts(tmp_path) == ["fault", "input"]
    assert "prompts.0" in (tmp_path / "0/result.json").read_text()


@pytest.mark.slow
def test_resume_keeps_a_result_only_while_everything_matches(quick, tmp_path, monkeypatch):
    model = shutil.copytree(quick[0].partition("=")[2], tmp_path / "model")
    prompts, root = tmp_path / "prompts.txt", tmp_path / "sweep"
    prompts.write_text("One\n")
    arguments = [
        "-m",
        *quick[2:],
        f"model.path={model}",
        f"prompts.file={prompts}",
        f"hydra.sweep.dir={root}",
    ]
    runs, run = [], runner.run
    monkeypatch.setattr(runner, "run", lambda *given: runs.append(1) or run(*given))

    def runs_again(*more):
        runs.clear()
        assert main([*arguments, "policy=bf16", *more]) == 0
        notes = json.loads((root / "0/result.json").read_text())["notes"]
        assert sum(note.startswith("Resumed") for note in notes) == (not runs)
        return bool(runs)

    assert runs_again("resume=true")
    assert not runs_again("resume=true")
    assert runs_again()
    prompts.write_text("Two\n")
    assert runs_again("resume=true")
    write_checkpoint(model, seed=1, num_hidden_layers=1)
    assert runs_again("resume=true")
    kept = root / "0/result.json"
    kept.write_text(kept.read_text().replace('"promote"', '"reject"'))
    assert runs_again("resume=true")
    assert not runs_again("resume=true")
    monkeypatch.setattr(provenance, "code_fingerprint", lambda: "other code")
    assert runs_again("resume=true")
    assert runs_again("resume=true", "generation.batch_size=3")


@pytest.mark.gpu
def test_memory_does_not_grow_and_each_peak_is_the_jobs_own(tmp_path, monkeypatch):
    model = write_checkpoint(tmp_path / "model", num_hidden_layers=1)
    before, after, run = [], [], runner.run

    def measured(*given):
        before.append((torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()))
        if len(before) == 1:
            torch.empty(2**31, dtype=torch.uint8, device="cuda")  # a peak that must not reach later jobs
        result = run(*given)
        after.append(result["gates"]["throughput"]["candidate"]["peak_bytes"])
        return result

    monkeypatch.setattr(runner, "run", measured)
    policies = [*App().choices("policy"), "bf16"]
    code = main(
        [
            *("-m", f"policy={','.join(policies)}", "device=cuda", f"model.path={model}"),
            *("prompts.texts=[One,Two]", "generation.max_new_tokens=8", "gate.throughput.enabled=false"),
            *("gate.cache_baseline=false", f"hydra.sweep.dir={tmp_path / 'sweep'}"),
        ]
    )
    assert code in (0, 1), (tmp_path / "sweep/summary.md").read_text()
    assert policies[0] == "bf16"
    assert len(after) == len(policies)
    # What lasts for the process, such as the kernels' scratch space, is there after the first job.
    held = [allocated for allocated, _ in before[1:]] + [torch.cuda.memory_allocated()]
    assert max(held) == held[0], held
    assert all(peak == allocated for allocated, peak in before[1:]), before
    assert 0 < after[-1] <= after[0] < 2**31, after
