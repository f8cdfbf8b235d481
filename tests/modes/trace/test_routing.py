"""Mixtures of experts in the trace: a flipped near-tie is told from each kind of fault."""

import copy
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from support.driving import open_engine, random_tokens
from support.tiny import load_reference, open_path, write_variant
from support.tiny_quantized import edit_tensors

import gates
from gates.engines.native import torch_ops
from gates.modes.trace.sides import side_of_engine

TOKENS, PREFILLED = random_tokens(24), 23
ROUTER, EXPERT = "model.layers.1.mlp.gate.weight", "model.layers.1.mlp.experts.4.{}_proj.weight"
ALONE = {"isolate": True, "keep_going": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_variant(tmp_path_factory.mktemp("model"), "qwen3_moe", num_hidden_layers=2)


@pytest.fixture(scope="module")
def in_fp32(model):
    """Against it, every op has rounding noise on top of the fault."""
    return side(model, engine="transformers")


def side(folder, **policy):
    return gates.engine_side(folder, device="cpu", **policy)


def edited(model, folder, changes):
    return edit_tensors(shutil.copytree(model, folder), changes)


def routed_by(folder, route):
    engine = open_engine(folder, "cpu")
    engine.prefiller.ops = engine.decoder.ops = SimpleNamespace(**vars(torch_ops) | {"route": route})
    return side_of_engine(engine, "faulty", open_path(folder))


def traced(reference, candidate, **options):
    return gates.align(reference, candidate, TOKENS, position=PREFILLED, **options)


def causes(trace):
    return [(cause["kind"], cause["op"], cause["layer"]) for cause in trace["causes"]]


def twins(noise):
    """Expert 1's row of the router is expert 0's, before every weight gets that much noise."""

    def change(rows):
        factors = 1 + noise * torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
        return (torch.cat((rows[:1], rows[:1], rows[2:])) * factors).bfloat16()

    return change


def garbage(weight):
    return weight.roll(1, dims=1)


@pytest.fixture(scope="module")
def tied(model, tmp_path_factory):
    """Two checkpoints whose routers differ by rounding, which decides between experts 0 and 1."""
    folder = tmp_path_factory.mktemp("tied")
    return [edited(model, folder / str(noise), {ROUTER: twins(noise)}) for noise in (0.004, -0.004)]


def test_a_flipped_near_tie_is_no_fault(tied):
    sides = side(tied[0], engine="transformers"), side(tied[1])
    trace = traced(*sides)
    assert trace["first_failure"]["op"] == "experts"
    assert causes(trace) == [("routing_tie", "router", 1)]
    assert re.search(
        "takes expert (1 in place of expert 0|0 in place of expert 1)", trace["causes"][0]["sentence"]
    )
    assert "tie in routing" in trace["summary"]
    assert traced(*sides, **ALONE)["aligned"]


def test_a_flip_hides_no_fault_behind_it_or_in_the_expert_that_it_adds(tied, tmp_path):
    head = edited(tied[1], tmp_path / "head", {"lm_head.weight": lambda weight: 1.5 * weight})
    trace = traced(side(tied[0]), side(head))
    assert (trace["first_failure"]["op"], causes(trace)) == ("experts", [("scale", "logits", None)])
    assert "the likely fault is at logits" in trace["summary"]
    for expert in (0, 1):
        broken = edited(
            tied[1], tmp_path / str(expert), {EXPERT.replace("4", str(expert)).format("up"): garbage}
        )
        assert causes(traced(side(tied[0]), side(broken))) == [("expert", "experts", 1)]


def test_an_exact_tie_that_is_broken_the_other_way(model, tmp_path):
    def highest_first(scores, *rest):
        return torch_ops.route(scores * (1 + 1e-6 * scores.sign() * torch.arange(scores.shape[1])), *rest)

    folder = edited(model, tmp_path / "equal", {ROUTER: twins(0)})
    (cause,) = traced(side(folder), routed_by(folder, highest_first))["causes"]
    assert cause["kind"] == "routing_tie"
    assert "between experts 0 and 1" in cause["sentence"]


# tensor, its change, op, cause, words of its sentence
FAULTS = {
    "router_rows_rolled": (ROUTER, lambda rows: rows.roll(1, dims=0), "router", "weights", "their layout"),
    "router_scaled": (ROUTER, lambda rows: 2 * rows, "router", "scale", "a scaling error"),
    "expert_garbage": (EXPERT.format("gate"), garbage, "experts", "expert", "expert 4 "),
    "expert_empty": (
        EXPERT.format("down"),
        torch.zeros_like,
        "experts",
        "expert",
        "4 alone is scaled by 0.00",
    ),
    "expert_scaled": (
        EXPERT.format("up"),
        lambda weight: 2 * weight,
        "experts",
        "expert",
        "4 alone is scaled by 2.00",
    ),
    "expert_noisy": (
        EXPERT.format("up"),
        lambda w: w + garbage(w) / 3,
        "experts",
        "expert",
        "go to expert 4 are",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_router_or_expert_is_named(model, in_fp32, tmp_path, fault):
    tensor, change, op, kind, words = FAULTS[fault]
    trace = traced(in_fp32, side(edited(model, tmp_path / "a", {tensor: change})))
    assert causes(trace) == [(kind, op, 1)]
    assert words in trace["causes"][0]["sentence"]


def test_quantized_experts_are_noise_and_hide_no_broken_one(model, tmp_path):
    weights = {"weights": {"gate_up": "nvfp4", "down": "nvfp4"}}
    for options in ({}, ALONE):
        assert causes(traced(side(model), side(model, **weights), **options)) == [("noise", "experts", 0)]
    broken = side(edited(model, tmp_path / "a", {EXPERT.format("gate"): garbage}), **weights)
    (cause,) = traced(side(model), broken, **ALONE)["causes"]
    assert (cause["kind"], cause["layer"], "expert 4 " in cause["sentence"]) == ("expert", 1, True)


def weighing(change):
    def route(*arguments):
        found = torch_ops.route(*arguments)
        return found._replace(weights=change(found.weights))

    return route


@pytest.mark.parametrize(
    "route",
    [
        lambda scores, rule: torch_ops.route(scores, rule._replace(normalized=False)),
        weighing(lambda weights: weights.flip(1)),
        weighing(lambda weights: torch.full_like(weights, 0.5)),
        weighing(lambda weights: weights * torch.tensor([1, 0])),
    ],
    ids=["not_normalized", "swapped", "uniform", "last_dropped"],
)
def test_wrong_routing_weights_are_named(model, in_fp32, route):
    trace = traced(in_fp32, routed_by(model, route))
    assert causes(trace) == [("routing_weights", "experts", 0)]


def test_a_side_without_experts_has_their_sum_as_down(model, in_fp32):
    mine = load_reference(model)
    faulty = copy.deepcopy(mine)
    faulty.model.layers[1].mlp.experts.down_proj.data *= 2
    healthy, wrong = (
        traced(in_fp32, gates.module_side(each, {"down": "model.layers.*.mlp"})) for each in (mine, faulty)
    )
    assert (healthy["aligned"], healthy["compared"]) == (True, 2 * 2)
    assert causes(wrong) == [("scale", "down", 1)]
