import shlex

import pytest
import torch
from support.planted import plant, run_gate, with_logits
from support.tiny import load_reference, make_tokenizer

from gates.compare.divergence import Texts, find_divergences
from gates.engines.protocols import Generated
from gates.modes.gate.checks.tokens import tokens_check
from gates.results.result import exit_code


def test_a_control_run_promotes_and_is_labelled(model, device):
    result = run_gate(model, device=str(device), policy__name="renamed", policy__prefill="bf16")
    assert (result["verdict"], result["control"], exit_code(result)) == ("promote", True, 0)
    assert result["summary"].startswith("Control run")
    assert result["tokens_compared"] == sum(len(each["baseline_tokens"]) for each in result["prompts"]) > 3
    assert result["gates"]["tokens"]["first_divergence"] is None
    assert result["gates"]["quality"]["mean_kl"] is None
    assert "explanation" not in result


def test_a_lossless_policy_promotes_and_is_no_control(model, device):
    result = run_gate(model, device=str(device), policy__weights__gate_up="lossless12")
    assert (result["verdict"], result["control"]) == ("promote", False)
    ran = {(each["role"], each["format"]) for each in result["candidate"]["placements"]}
    assert {("gate_up", "lossless12"), ("down", "bf16")} <= ran


@pytest.mark.parametrize("gate", ["strict", "quality"])
def test_a_flip_is_named_with_the_margin_that_transformers_gives(model, monkeypatch, gate):
    clean = run_gate(model)["prompts"][1]
    history = clean["prompt_tokens"] + clean["baseline_tokens"][:3]
    with torch.no_grad():
        best = load_reference(model)(torch.tensor([history])).logits[0, -1].topk(20)
    own, other = best.indices[0].item(), best.indices[-1].item()

    def flip(logits, positions, phase):
        logits[positions == len(history) - 1, other] += 50

    plant(monkeypatch, with_logits(flip))
    result = run_gate(model, ["policy=x", "expect=reject"], gate__name=gate)
    found = result["gates"]["tokens"]["first_divergence"]
    assert exit_code(result) == 1
    assert [each["divergence"] for each in result["prompts"]] == [None, found, None]
    assert (found["prompt"], found["step"], found["kind"]) == (1, 3, "damage")
    assert (found["baseline_token"], found["candidate_token"]) == (own, other)
    assert found["margin"] == pytest.approx((best.values[0] - best.values[-1]).item(), abs=0.1)
    assert found["margin"] + found["candidate_margin"] == pytest.approx(50, abs=1e-3)
    assert found["candidate_text"] == make_tokenizer().decode([other])
    assert found["context"] == make_tokenizer().decode(history[-16:])
    explanation = result["explanation"]
    assert (explanation["kind"], explanation["measured"]) == ("damage", False)
    assert "no noise floor was measured" in explanation["sentence"]
    assert shlex.split(explanation["next_steps"][-1]["command"])[:7] == [
        *("python", "-m", "gates", "policy=x", "mode=trace", "trace.prompt=1", "trace.step=3")
    ]


def test_a_near_tie_is_still_rejected(model):
    result = run_gate(model, policy__weights__down="nvfp4", gate__tie_margin=100.0)
    assert (result["verdict"], result["explanation"]["kind"]) == ("reject", "near_tie")
    for each in result["prompts"]:
        assert each["baseline_text"].startswith(each["shared_text"])
        assert each["candidate_text"].startswith(each["shared_text"])


def test_another_checkpoint_is_really_run(model, other_weights):
    result = run_gate(model, policy__checkpoint=str(other_weights))
    assert (result["verdict"], result["control"]) == ("reject", False)
    assert result["baseline"]["fingerprint"] != result["candidate"]["fingerprint"]


@pytest.mark.slow
@pytest.mark.parametrize("gate", ["strict", "quality"])
@pytest.mark.parametrize("sides", [["baseline"], ["candidate"], ["baseline", "candidate"]], ids="+".join)
@pytest.mark.parametrize(("value", "step"), [(torch.nan, 0), (torch.inf, 5), (-torch.inf, 2)])
def test_logits_that_are_not_finite_reject(model, monkeypatch, gate, sides, value, step):
    def spoil(logits, positions, phase):
        logits[positions == step + 1, 7] = value

    plant(monkeypatch, with_logits(spoil), *sides)
    result = run_gate(model, gate__name=gate, prompts__texts=["a"])
    assert len(result["prompts"][0]["prompt_tokens"]) == 2
    assert (exit_code(result), result["explanation"]["kind"]) == (1, "not_finite")
    assert not result["gates"]["tokens" if gate == "strict" else "quality"]["passed"]
    assert f"step {step}" in result["explanation"]["sentence"]


@pytest.mark.parametrize(
    ("baseline", "candidate", "step", "reason"),
    [
        (Generated([4, 5]), Generated([4, 5, 6]), 2, "length"),
        (Generated([4, 5, 6]), Generated([4]), 1, "length"),
        (Generated([4, 5, 6]), Generated([4, 5, 7]), 2, "token"),
        (Generated([4], finite=False), Generated([4], finite=False), 1, "not_finite"),
        (Generated([4, 5]), Generated([4, 5], finite=False), 2, "not_finite"),
    ],
)
def test_sequences_must_be_equal_and_whole(baseline, candidate, step, reason):
    found = find_divergences([baseline], [candidate], Texts([[1]], [baseline.tokens], str))
    assert (found[0]["step"], found[0]["reason"]) == (step, reason)
    assert not tokens_check([baseline], found, decides=True)["passed"]


def test_a_missing_sequence_or_no_token_never_passes():
    with pytest.raises(ValueError, match="shorter"):
        find_divergences([Generated([4])] * 2, [Generated([4])], Texts([[1], [1]], [[4], [4]], str))
    assert not tokens_check([Generated([])], [None], decides=True)["passed"]
