import shutil

import pytest

from gates.cli import main


@pytest.mark.slow
def test_a_sweep_clears_the_run_folders_that_it_does_not_write_to(quick, cells, tmp_path):
    """It runs, though `hydra.run.dir` varies by job. No old promotion is left there to merge."""
    old, bystander = (shutil.copytree(cells / "promoted", tmp_path / name) for name in ("nvfp4_all", "other"))
    folders = [f"hydra.run.dir={tmp_path}/${{policy.name}}", f"hydra.sweep.dir={tmp_path / 'sweep'}"]
    assert main([*quick, "-m", "policy=nvfp4_all", *folders]) == 1
    assert main(["merge", str(old), "--output", str(tmp_path / "merged")]) == 3
    assert (bystander / "result.json").exists()


@pytest.mark.slow
def test_so_it_does_where_a_file_names_them(script, cells, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script("rejected")
    old = shutil.copytree(cells / "promoted", tmp_path / "nvfp4_all")
    (tmp_path / "mine.yaml").write_text("defaults: [config, _self_]\nhydra:\n  run:\n    dir: ${policy.name}")
    assert main(["-cd", ".", "-cn", "mine", "-m", "policy=nvfp4_all", "device=cpu"]) == 1
    assert not (old / "result.json").exists()
