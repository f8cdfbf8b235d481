"""An export from the command line."""

import shlex
import shutil

from gates.cli import main


def test_it_prints_the_next_commands_and_is_never_resumed(model, tmp_path, capsys):
    out = tmp_path / "my export"
    kept = [f"model.path={model}", "device=cpu"]
    too_few = ["prompts.texts=[Hi]", "generation.max_new_tokens=2"]  # for the verdict of the printed gate
    arguments = [*kept, *too_few, "gate.throughput.enabled=false", "policy=bf16", "resume=true"]
    arguments += [f"export.path={out}", f"hydra.run.dir={tmp_path / 'run'}"]
    assert main(arguments) == 0
    lines = [line.strip().removeprefix("$ ") for line in capsys.readouterr().out.splitlines()]
    assert any(line.startswith(shlex.join(["vllm", "serve", str(out)])) for line in lines)
    gate = ["python", "-m", "gates", *kept, "policy.server.url=http://127.0.0.1:8000", "gate=release"]
    assert shlex.join(gate) in lines
    assert main(arguments) == 2
    shutil.rmtree(out)
    assert main(arguments) == 0
    assert (out / "config.json").exists()
