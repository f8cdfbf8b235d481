import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.tiny import write_checkpoint

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_wheel_runs_a_gate_outside_the_checkout(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(CHECKOUT)).build(directory=str(tmp_path), versions=["standard"])
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile"]
    subprocess.run([*install, "--target", site, wheel], check=True, capture_output=True)

    model = write_checkpoint(tmp_path / "model", num_hidden_layers=1)
    quick = [f"model.path={model}", "prompts.texts=[One,Two]", "generation.max_new_tokens=8", "device=cpu"]
    quick += ["gate.throughput.enabled=false"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    run = subprocess.run([site / "bin/gates", *quick], cwd=tmp_path, env=environment, capture_output=True)
    assert run.returncode == 0, run.stdout + run.stderr
    (folder,) = tmp_path.glob("outputs/*/*")
    assert json.loads((folder / "result.json").read_text())["verdict"] == "promote"
    assert str(site / "gates/conf") in (folder / ".hydra/hydra.yaml").read_text()

    # The CPU run reads no kernel source, so look for every file.
    package = CHECKOUT / "src"
    sources = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert [path for path in sources if not (site / path.relative_to(package)).exists()] == []
