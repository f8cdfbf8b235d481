"""Searches on mixtures of experts."""

import pytest
import yaml
from support.driving import open_engine
from support.planted import run_gate
from support.searches import format_of, run_search
from support.tiny import write_variant
from support.tiny_quantized import edit_tensors

from gates import report
from gates.settings.policy import RoleFormats
from gates.settings.side import SideSettings

EXPERTS, CHOSEN, HIDDEN, INNER = 6, 2, 64, 32
BRIEF = {"search__formats": ["nvfp4"], "prompts__texts": ["Hi", "A cat", "1 + 2", "No"]}
BRIEF |= {"generation__max_new_tokens": 3}
SMALL = {"num_hidden_layers": 2, "hidden_size": HIDDEN, "moe_intermediate_size": INNER, "head_dim": 16}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Only the last layer's experts add much to the residual."""
    folder = write_variant(tmp_path_factory.mktemp("model"), "qwen3_moe", **SMALL)
    quiet = [f"model.layers.{layer}.self_attn.o_proj.weight" for layer in range(2)]
    quiet += [f"model.layers.0.mlp.experts.{expert}.down_proj.weight" for expert in range(EXPERTS)]
    return edit_tensors(folder, dict.fromkeys(quiet, lambda weight: weight / 1000))


@pytest.mark.slow
def test_the_experts_roles_are_sites_and_the_winners_file_runs(model, tmp_path, device):
    result = run_search(model, tmp_path, device=str(device), **BRIEF)
    assert result["search"]["outcome"] == "found"
    for role in ("expert_gate_up", "expert_down"):
        assert [format_of(result, role, layer) for layer in range(2)] == ["nvfp4", "bf16"]
    assert format_of(result, "router", 0) == "bf16"
    assert result["search"]["confirmation"]["routing"]["experts"] == 2 * EXPERTS
    report.write_run(result, tmp_path)
    stored = yaml.safe_load((tmp_path / "search_policy.yaml").read_text())
    again = SideSettings(**stored | {"weights": RoleFormats(**stored["weights"])})
    assert open_engine(model, device, again).bytes_held == result["search"]["winner"]["bytes_held"]


def test_all_experts_are_held_and_the_chosen_are_read(model):
    memory = run_gate(model, prompts__texts=["Hi"], policy__weights__expert_down="row_fp8")["gates"][
        "throughput"
    ]
    saved = 2 * (
        HIDDEN * INNER - 4 * HIDDEN
    )  # for one expert in each layer: a byte a weight, less the scales
    held, read = (
        memory["baseline"][key] - memory["candidate"][key]
        for key in ("weight_bytes_held", "weight_bytes_read")
    )
    assert (held, read) == (EXPERTS * saved, CHOSEN * saved)


@pytest.mark.slow
def test_for_an_export_a_layers_experts_change_together(model, tmp_path):
    result = run_search(model, tmp_path, **BRIEF, export__path=str(tmp_path / "out"))
    assert {"experts"} == {each["role"] for each in result["search"]["probes"]} - {"qkv", "attn_out", "head"}
    assert format_of(result, "expert_gate_up", 0) == format_of(result, "expert_down", 0) == "nvfp4"
    assert format_of(result, "expert_gate_up", 1) == format_of(result, "expert_down", 1)
