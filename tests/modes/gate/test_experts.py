"""Experts that no prompt reaches are judged by their weights."""

import shutil

import pytest
import torch
from planted import run_gate
from tiny import load_reference, write_checkpoint
from tiny_quantized import edit_tensors, write_quantized

EXPERTS = 24
SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "moe_intermediate_size": 32, "num_experts_per_tok": 2}


def gate(base, candidate, **overrides):
    settings = {"model__engine": "transformers", "gate__name": "quality", "prompts__texts": ["Hi", "A river"]}
    return run_gate(base, policy__checkpoint=str(candidate), **settings | overrides)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("experts"), "qwen3_moe", num_experts=EXPERTS, **SIZES)


@pytest.fixture(scope="module")
def reached(base):
    """(layer, expert), from the routers' logits in transformers."""
    reference, found = load_reference(base), set()
    for row in gate(base, base)["prompts"]:
        ids = torch.tensor([row["prompt_tokens"] + row["baseline_tokens"][:-1]])
        first, last = reference(ids, output_router_logits=True).router_logits
        for layer, logits in enumerate((first, last[len(row["prompt_tokens"]) - 1 :])):
            found |= {(layer, expert) for expert in logits.topk(2).indices.flatten().tolist()}
    return found


@pytest.fixture(scope="module")
def idle(reached):
    return next(expert for expert in range(EXPERTS) if (1, expert) not in reached)


@pytest.mark.parametrize("damage", [torch.zeros_like, lambda weight: 1.2 * weight])
def test_a_broken_expert_that_no_prompt_reaches_rejects(base, reached, idle, tmp_path, damage, device):
    name = f"model.layers.1.mlp.experts.{idle}.down_proj.weight"
    result = gate(
        base, edit_tensors(shutil.copytree(base, tmp_path / "copy"), {name: damage}), device=str(device)
    )
    assert (result["verdict"], result["gates"]["quality"]["passed"]) == ("reject", True)
    (difference,) = result["gates"]["artifact"]["differences"]
    assert difference["name"] == "experts"
    assert f"Expert {idle} of layer 1" in difference["summary"]
    assert any(f"reached {len(reached)} of the candidate's {2 * EXPERTS}" in note for note in result["notes"])


def test_quantized_experts_pass_unless_one_has_a_wrong_scale(base, idle, tmp_path):
    folder = write_quantized(base, tmp_path, "ct_fp8_row")
    assert gate(base, folder)["gates"]["artifact"]["differences"] == []
    edit_tensors(folder, {f"model.layers.1.mlp.experts.{idle}.up_proj.weight_scale": lambda scale: 2 * scale})
    assert not gate(base, folder)["gates"]["artifact"]["passed"]
    assert gate(base, folder, gate__allow=["experts"])["gates"]["artifact"]["passed"]


def test_experts_that_were_all_rescaled_cannot_be_checked(base, tmp_path):
    changes = {}
    for expert in (f"model.layers.1.mlp.experts.{index}" for index in range(EXPERTS)):
        changes[f"{expert}.up_proj.weight"] = lambda weight: 2 * weight
        changes[f"{expert}.down_proj.weight"] = lambda weight: weight / 2
    result = gate(base, edit_tensors(shutil.copytree(base, tmp_path / "copy"), changes))
    assert result["verdict"] == "promote"
    assert [each["name"] for each in result["gates"]["artifact"]["differences"]] == ["unchecked"]
