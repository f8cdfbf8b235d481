"""`mode=trace`, through the runner."""

import shutil

import pytest
from support.planted import PROMPTS, run_gate, settings_for
from support.tiny import write_checkpoint
from support.tiny_quantized import edit_tensors

from gates.common.errors import InputError
from gates.launch.modes import run
from gates.results.result import exit_code


def run_trace(model, **overrides):
    return run_gate(model, mode="trace", **overrides)


def test_a_control_traces_the_first_prompts_first_steps(model, device):
    result = run_trace(model, device=str(device))
    trace, first = result["trace"], result["prompts"][0]
    assert (result["mode"], result["verdict"], result["control"], result["gates"]) == (
        "trace",
        "promote",
        True,
        {},
    )
    assert (trace["prompt"], trace["step"], trace["first_failure"], trace["first_difference"]) == (
        0,
        4,
        None,
        None,
    )
    assert trace["tokens"] == first["prompt_tokens"] + first["baseline_tokens"][:4]
    assert len(result["prompts"]) == len(PROMPTS)


@pytest.mark.slow
def test_the_default_is_the_gates_first_divergence(model):
    policy = {"policy__head": "nvfp4", "policy__prefill": "bf16", "generation__max_new_tokens": 12}
    parted = run_gate(model, **policy)["gates"]["tokens"]["first_divergence"]
    found = run_trace(model, **policy)["trace"]
    assert (found["prompt"], found["step"]) == (parted["prompt"], parted["step"])
    assert found["logits"]["reference_argmax"]["token"] == parted["baseline_token"]
    assert found["logits"]["candidate_argmax"]["token"] == parted["candidate_token"]
    assert found["logits"]["candidate_argmax"]["text"] == parted["candidate_text"]
    assert (found["first_failure"]["op"], found["first_failure"]["step"]) == ("logits", 1)

    for given in ({}, {"trace__step": parted["step"]}):
        named = run_trace(model, trace__prompt=parted["prompt"], **given, **policy)["trace"]
        assert (named["tokens"], named["logits"]) == (found["tokens"], found["logits"])


def test_another_checkpoint(model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    edit_tensors(other, {"model.layers.2.mlp.down_proj.weight": lambda weight: 1.5 * weight})

    result = run_trace(model, policy__checkpoint=str(other), trace__tokens=[1, 20, 30, 40], trace__position=2)
    trace = result["trace"]
    assert (result["verdict"], exit_code(result), trace["prompt"], trace["step"]) == ("reject", 1, None, 2)
    assert (trace["first_failure"]["layer"], trace["first_failure"]["op"]) == (2, "down")
    assert "scaled by 1.5" in trace["causes"][0]["sentence"]


def test_transformers_as_the_reference(model, device):
    result = run_trace(
        model, device=str(device), trace__reference="transformers", trace__prompt=1, trace__step=2
    )
    assert (result["verdict"], result["control"]) == ("promote", False)
    assert {each["kernel"] for each in result["baseline"]["placements"]} == {"transformers_fp32"}
    assert result["trace"]["first_difference"]["op"] == "attn_norm"


def test_a_mixture_of_experts(tmp_path):
    model = write_checkpoint(tmp_path, "mixtral", hidden_size=48, intermediate_size=80, num_local_experts=4)
    layers = {1: {"gate_up": "nvfp4"}}
    trace = run_trace(model, model__engine="transformers", policy__layers=layers)["trace"]
    assert (trace["first_failure"]["layer"], trace["first_failure"]["op"]) == (1, "experts")
    assert [cause["kind"] for cause in trace["causes"]] == ["noise"]
    assert trace["notes"] == []


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"trace__prompt": 3}, "0 to 2"),
        ({"trace__step": 6}, "0 to 5"),
        ({"trace__step": -1}, "negative"),
        ({"trace__position": 2}, "trace.tokens"),
        ({"trace__tokens": [1, 2], "trace__prompt": 0}, "replaces"),
        ({"trace__tokens": [1, 999]}, "999"),
        ({"trace__tokens": [1] * 5000}, "4096"),
        ({"trace__limits": "tight"}, "relative, absolute, exact"),
        ({"trace__step": 0, "policy__prefill": "bf16", "policy__head": "nvfp4"}, "only prefill was traced"),
    ],
)
def test_bad_settings_are_refused(model, overrides, words):
    with pytest.raises(InputError, match=words):
        run_trace(model, **overrides)


@pytest.mark.gpu
@pytest.mark.smollm2
@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("format", ["bf16", "block_fp8"])
def test_cpu_against_cuda_on_smollm2_raises_no_alarm(smollm2, tmp_path, format, isolate):
    formats = {f"{side}__weights__gate_up": format for side in ("baseline", "policy")}
    settings = settings_for(
        smollm2, mode="trace", policy__device="cuda", prompts__chat=True, trace__isolate=isolate, **formats
    )
    result = run(settings, tmp_path)
    trace = result["trace"]
    print(trace["summary"], *(cause["sentence"] for cause in trace["causes"]))
    assert (trace["reference"]["device"], trace["candidate"]["device"]) == ("cpu", "cuda:0")
    assert result["verdict"] == "promote"
    assert {cause["kind"] for cause in trace["causes"]} <= {"noise"}
    assert trace["compared"] == (trace["step"] + 1) * (9 * 30 + 3)
