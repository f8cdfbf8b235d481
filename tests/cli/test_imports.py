import subprocess
import sys

import pytest

from gates.cli import main

SHAPE = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.slow
def test_a_random_model_imports_no_library_that_it_does_not_need(tmp_path):
    arguments = ["model=random_llama_1b", *(f"model.random.{key}={size}" for key, size in SHAPE.items())]
    arguments += ["policy=lossless", "gate=quality", "device=cpu", "prompts.limit=1"]
    arguments += ["generation.max_new_tokens=2", "gate.throughput.enabled=false", f"hydra.run.dir={tmp_path}"]
    assert main(arguments) == 0
    command = [sys.executable, "-X", "importtime", "-m", "gates", *arguments]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "PROMOTE" in run.stdout
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "torch" in imported
    assert not imported & {"transformers", "matplotlib", "gguf", "httpx", "compressed_tensors", "accelerate"}
