"""The experts' roles in a policy, and what a model makes of them."""

import pytest
from support.planted import run_gate, settings_for
from support.tiny import write_variant
from support.tiny_quantized import write_quantized

from gates.common.errors import InputError
from gates.sides.job import open_job

SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 16}
BRIEF = {"prompts__texts": ["Hi"], "generation__max_new_tokens": 2}
ENGINES = ["gates", "transformers"]


@pytest.fixture(scope="module")
def routed(tmp_path_factory):
    return write_variant(tmp_path_factory.mktemp("routed"), "qwen3_moe", **SMALL)


@pytest.fixture(scope="module")
def quantized(routed, tmp_path_factory):
    return write_quantized(routed, tmp_path_factory.mktemp("quantized"), "ct_fp8_row")


def opened(folder, **overrides):
    return open_job(settings_for(folder, **overrides), folder)


def formats(result):
    placements = result["candidate"]["placements"]
    return {each["role"]: each["format"] for each in placements if each["format"] != "bf16"}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "named",
    [
        {"policy__weights__expert_down": "row_fp8"},
        {"policy__weights__router": "row_fp8"},
        {"baseline__layers": {0: {"expert_gate_up": "bf16"}}},
    ],
)
def test_a_role_that_the_model_lacks_is_refused(model, engine, named):
    with pytest.raises(
        InputError, match=r"has the role .* Remove it. The roles there: qkv, attn_out, gate_up"
    ):
        opened(model, model__engine=engine, **named)


@pytest.mark.parametrize("engine", ENGINES)
def test_experts_follow_the_dense_roles_unless_they_are_named(routed, engine):
    weights = {"policy__weights__gate_up": "fp8_int4", "policy__weights__down": "fp8_int4"}
    weights |= {"policy__weights__expert_down": "int8", "policy__weights__router": "row_fp8"}
    result = run_gate(routed, **BRIEF, model__engine=engine, **weights)
    assert formats(result) == {"expert_gate_up": "fp8_int4", "expert_down": "int8", "router": "row_fp8"}


def test_two_spellings_of_one_arithmetic_are_a_control(routed):
    job = opened(routed, baseline__weights__down="int8", policy__weights__expert_down="int8")
    assert job.control
    assert job.baseline.arithmetic.definition() == job.candidate.arithmetic.definition()


def test_each_role_counts_in_the_definition(tmp_path):
    folder = write_variant(tmp_path, "gemma4_moe", hidden_size=64)
    named = [
        {},
        {"gate_up": "int8"},
        {"gate_up": "int8", "expert_gate_up": "bf16"},
        {"expert_gate_up": "int8"},
    ]
    named += [{"expert_down": "int8"}, {"router": "int8"}]
    jobs = [opened(folder, policy__layers={1: each}) for each in named]
    assert len({job.candidate.arithmetic.definition() for job in jobs}) == len(named)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("named", "remedy"),
    [
        ({"policy__weights__gate_up": "fp8_int4"}, "policy.weights.expert_gate_up=fp8_int4"),
        (
            {"policy__layers": {1: {"down": "int4"}}, "policy__weights__qkv": "int4"},
            "layers.1.expert_down=int4",
        ),
    ],
)
def test_a_format_that_stored_experts_would_not_take_says_what_to_name(quantized, engine, named, remedy):
    with pytest.raises(InputError, match=f"stores them quantized.*{remedy}"):
        opened(quantized, model__engine=engine, **named)


def test_a_format_that_the_experts_own_role_hides_is_refused(routed):
    with pytest.raises(InputError, match="gives another format"):
        opened(routed, policy__weights__gate_up="int8", policy__weights__expert_gate_up="bf16")


def test_a_policy_for_all_roles_passes_over_stored_experts_and_says_so(quantized):
    result = run_gate(quantized, **BRIEF, policy__weights__qkv="int8", policy__weights__down="int8")
    assert formats(result)["qkv"] == "int8"
    assert formats(result)["expert_down"] == "row_fp8"
    assert any("unless policy.weights.expert_down is set" in note for note in result["notes"])
