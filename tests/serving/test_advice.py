"""A promotion of lossless weights says how to serve them."""

import shlex

import pytest
import torch
from support.planted import plant, run_gate, with_logits
from support.tiny import write_checkpoint

from gates.cli import main

LOSSLESS = {"policy__weights__down": "lossless12"}


def test_it_prints_the_commands_to_serve_and_to_gate(model, tmp_path, capsys):
    kept = [f"model.path={model}", "device=cpu"]
    short = ["prompts.texts=[Hi]", "generation.max_new_tokens=2", "gate.throughput.enabled=false"]
    assert main([*kept, *short, "policy=lossless", f"hydra.run.dir={tmp_path}"]) == 0
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    assert commands[-2][:5] == ["vllm", "serve", str(model), "--quantization", "gates_lossless"]
    assert commands[-1][3:] == [*kept, "policy.server.url=http://127.0.0.1:8000", "gate=release"]


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        LOSSLESS | {"policy__head": "certified_fp8"},
        LOSSLESS | {"policy__kv_cache": "fp8", "baseline__kv_cache": "fp8"},
    ],
)
def test_it_is_not_offered_for_what_the_plug_in_does_not_compute(overrides, model):
    result = run_gate(model, **overrides)
    assert (result["verdict"], "plugin" in result) == ("promote", False)


def test_nor_for_weights_that_lose_bits_in_bf16(tmp_path):
    result = run_gate(write_checkpoint(tmp_path, dtype=torch.float16, num_hidden_layers=1), **LOSSLESS)
    assert (result["verdict"], "plugin" in result) == ("promote", False)


def test_nor_after_a_rejection(model, monkeypatch):
    assert "plugin" in run_gate(model, **LOSSLESS)
    plant(monkeypatch, with_logits(lambda logits, *_: logits.neg_()))
    assert "plugin" not in run_gate(model, **LOSSLESS)
