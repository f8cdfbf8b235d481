"""A mixture's routing in the verdict. Experts that no prompt reaches are judged by their weights."""

import csv
import shutil
from collections import Counter

import pytest
import torch
from support.planted import run_gate
from support.tiny import edit_json, load_reference, write_checkpoint, write_variant
from support.tiny_quantized import edit_tensors, write_quantized

from gates import report
from gates.modes.gate.differences import experts
from gates.results.result import NamedResult, read_result

EXPERTS = 24
PROMPTS = {"prompts__texts": ["Hi", "A river"], "generation__max_new_tokens": 4}
SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "moe_intermediate_size": 32, "num_experts_per_tok": 2}


in_both_engines = pytest.mark.parametrize("engine", ["gates", "transformers"])


def gate(base, candidate, engine="gates", **overrides):
    settings = {"model__engine": engine, "gate__name": "quality", **PROMPTS}
    return run_gate(base, policy__checkpoint=str(candidate), **settings | overrides)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("experts"), "qwen3_moe", num_experts=EXPERTS, **SIZES)


def choices(folder, rows):
    """(prompt, position, layer) -> its experts, from the routers' logits in transformers."""
    reference, found = load_reference(folder), {}
    for prompt, row in enumerate(rows):
        tokens = torch.tensor([row["prompt_tokens"] + row["baseline_tokens"][:-1]])
        for layer, logits in enumerate(reference(tokens, output_router_logits=True).router_logits):
            for position, ids in enumerate(logits.topk(2).indices.tolist()):
                found[prompt, position, layer] = set(ids)
    return found


@pytest.fixture(scope="module")
def rows(base):
    return run_gate(base, **PROMPTS)["prompts"]


@pytest.fixture(scope="module")
def reached(base, rows):
    """(layer, expert). Of a prompt, the last layer's earlier tokens bear on no step."""
    return {
        (layer, expert)
        for (prompt, position, layer), ids in choices(base, rows).items()
        for expert in ids
        if layer == 0 or position >= len(rows[prompt]["prompt_tokens"]) - 1
    }


@pytest.fixture(scope="module")
def idle(reached):
    return next(expert for expert in range(EXPERTS) if (1, expert) not in reached)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "damage"), [("transformers", torch.zeros_like), ("gates", lambda weight: 1.2 * weight)]
)
def test_a_broken_expert_that_no_prompt_reaches_rejects(
    base, reached, idle, tmp_path, engine, damage, device
):
    name = f"model.layers.1.mlp.experts.{idle}.down_proj.weight"
    result = gate(
        base,
        edit_tensors(shutil.copytree(base, tmp_path / "copy"), {name: damage}),
        engine,
        device=str(device),
    )
    assert (result["verdict"], result["gates"]["quality"]["passed"]) == ("reject", True)
    (difference,) = result["gates"]["artifact"]["differences"]
    assert difference["name"] == "experts"
    assert f"Expert {idle} of layer 1" in difference["summary"]
    assert any(f"reached {len(reached)} of the candidate's {2 * EXPERTS}" in note for note in result["notes"])
    assert result["routing"]["judged_by_weights"] == 1


@pytest.mark.slow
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
    rescaled = edit_tensors(shutil.copytree(base, tmp_path / "copy"), changes)
    result = gate(base, rescaled)
    assert result["verdict"] == "reject"
    assert [each["name"] for each in result["gates"]["artifact"]["differences"]] == ["unreached_experts"]
    assert gate(base, rescaled, gate__allow=["unreached_experts"])["verdict"] == "promote"


@pytest.fixture(scope="module")
def swapped(base, tmp_path_factory):
    swap = {"model.layers.1.mlp.gate.weight": lambda weight: torch.cat((weight[:6].flip(0), weight[6:]))}
    return edit_tensors(shutil.copytree(base, tmp_path_factory.mktemp("swapped") / "copy"), swap)


@pytest.mark.slow
@in_both_engines
def test_the_share_of_other_choices(base, swapped, rows, tmp_path, capsys, engine, device):
    ours, theirs = choices(base, rows), choices(swapped, rows)
    differing = sum(ours[place] != theirs[place] for place in ours)
    result = gate(base, swapped, engine, device=str(device))
    routing = result["routing"]
    assert 0 < differing == routing["differing"]
    assert (routing["choices"], routing["differing_share"]) == (len(ours), differing / len(ours))
    assert [each["differing_share"] for each in routing["by_layer"]] == [0, 2 * differing / len(ours)]
    if engine == "gates":
        assert_in_every_report(result, tmp_path, capsys)


def assert_in_every_report(result, tmp_path, capsys):
    routing = result["routing"]
    report.write_run(result, tmp_path)
    report.print_run(result)
    assert read_result(tmp_path / "result.json") == result
    pages = [(tmp_path / name).read_text() for name in ("summary.md", "report.html", "junit.xml")]
    for text in (*pages, capsys.readouterr().out):
        assert f"{routing['differing_share']:.2%}" in text.replace("\\", "")
    report.write_summary([NamedResult("job", tmp_path, result)], tmp_path)
    (row,) = csv.DictReader((tmp_path / "summary.csv").read_text("utf-8-sig").splitlines())
    assert (row["experts_reached"], row["routing_differs"]) == (
        str(routing["reached"]),
        str(routing["differing_share"]),
    )


def test_experts_that_only_a_bf16_prefill_ran_are_not_reached(base, rows):
    result = gate(base, base, policy__weights__expert_down="fp8_int4", policy__prefill="bf16")
    decoded = {
        (layer, expert)
        for (prompt, position, layer), ids in choices(base, rows).items()
        for expert in ids
        if position >= len(rows[prompt]["prompt_tokens"])
    }
    by_layer = {each["layer"]: each["reached"] for each in result["routing"]["by_layer"]}
    assert by_layer == Counter(layer for layer, _ in decoded)
    assert result["routing"]["judged_by_weights"] == 2 * EXPERTS - len(decoded)


@pytest.mark.slow
@in_both_engines
def test_experts_that_both_sides_share_are_never_widened(base, engine, monkeypatch):
    ranks, measure = [], experts.relative_errors
    monkeypatch.setattr(
        experts, "relative_errors", lambda *both: ranks.append(both[0][0].ndim) or measure(*both)
    )
    routing = gate(base, base, engine, policy__weights__qkv="fp8_int4")["routing"]
    assert routing["reached"] < routing["experts"]
    assert routing["judged_by_weights"] == 0
    assert 2 not in ranks  # a router's rows may be


def test_an_unreached_expert_that_is_not_finite_is_far_off():
    healthy = torch.ones(4, 2, 2)
    broken = healthy.index_fill(0, torch.tensor(3), torch.nan)
    differences, _ = experts.judge_experts(
        {(0, "down"): experts.relative_errors(healthy, broken)}, {0: {0, 1}}
    )
    assert [each["name"] for each in differences] == ["experts"]


@pytest.mark.slow
def test_float16_overflow_inside_an_expert(base, reached, tmp_path):
    """Powers of two move from `down` to `up`, so that only the product overflows."""
    folder, factors = shutil.copytree(base, tmp_path / "copy"), {"up": 2.0**18, "down": 2.0**-18}
    edit_json(folder / "config.json", dtype="float16")
    assert gate(base, folder)["verdict"] == "promote"
    expert = f"model.layers.0.mlp.experts.{min(reached)[1]}"
    edit_tensors(
        folder,
        {
            f"{expert}.{part}_proj.weight": lambda w, factor=factor: w * factor
            for part, factor in factors.items()
        },
    )
    result = gate(base, folder, gate__allow=["experts"])
    assert result["verdict"] == "reject"
    assert "expert_gate_up in layer 0" in result["summary"]


def test_float16_overflow_that_a_layers_scalar_takes_back(tmp_path):
    base = write_variant(tmp_path / "base", "gemma4", hidden_size=64)
    changes = {
        "post_feedforward_layernorm.weight": lambda w: w * 2.0**16,
        "layer_scalar": lambda w: w * 2.0**-16,
    }
    edit_tensors(base, {f"model.layers.1.{name}": change for name, change in changes.items()})
    folder = shutil.copytree(base, tmp_path / "copy")
    edit_json(folder / "config.json", dtype="float16")
    assert "before the layer's scalar in layer 1" in gate(base, folder)["summary"]
