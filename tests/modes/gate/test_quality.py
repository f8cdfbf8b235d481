import numpy as np
import pandas as pd
import pytest
import torch
from support.driving import open_engine, random_tokens
from support.planted import PROMPTS, plant, run_gate, with_logits
from support.tiny import load_reference, write_checkpoint

from gates.common.errors import InputError
from gates.compare.confidence import estimate_over_prompts
from gates.compare.logits import compare_pairs
from gates.formats.registry import find_format
from gates.report.outcome import verdict_word

QUALITY = {"gate__name": "quality", "generation__max_new_tokens": 12}


@torch.no_grad()
def reference_logits(module, result):
    """[steps, vocab] in float64, for the baseline's tokens of all prompts."""
    rows = [
        module(torch.tensor([each["prompt_tokens"] + each["baseline_tokens"][:-1]])).logits[0]
        for each in result["prompts"]
    ]
    starts = [len(each["prompt_tokens"]) - 1 for each in result["prompts"]]
    return torch.cat([row[start:] for row, start in zip(rows, starts, strict=True)]).double().numpy()


def figures(a, b):
    p, q = (np.exp(x) / np.exp(x).sum(1, keepdims=True) for x in (a, b))
    kl = (p * np.log(p / q)).sum(1)
    change = (q - p)[np.arange(len(a)), a.argmax(1)]
    overlap = [len(set(np.argsort(-x)[:10]) & set(np.argsort(-y)[:10])) for x, y in zip(a, b, strict=True)]
    return {
        "top1_agreement": np.mean(a.argmax(1) == b.argmax(1)),
        "top10_overlap": np.mean(overlap) / 10,
        "mean_kl": kl.mean(),
        "median_kl": np.median(kl),
        "p99_kl": np.percentile(kl, 99),
        "max_kl": kl.max(),
        "relative_l2": np.mean(np.linalg.norm(b - a, axis=1) / np.linalg.norm(a, axis=1)),
        "max_abs_error": np.abs(b - a).max(),
        "mean_probability_change": change.mean(),
        "rms_probability_change": np.sqrt(np.mean(change**2)),
    }


def with_nvfp4_down(folder):
    module = load_reference(folder)
    for layer in module.model.layers:
        weight = layer.mlp.down_proj.weight
        weight.data = find_format("nvfp4").quantize(weight.data).dequantize()
    return module


def test_the_figures_agree_with_float64_on_the_logits_of_transformers(model):
    result = run_gate(model, **QUALITY, model__engine="transformers", policy__weights__down="nvfp4")
    a, b = reference_logits(load_reference(model), result), reference_logits(with_nvfp4_down(model), result)
    quality, expected = result["gates"]["quality"], figures(a, b)
    assert {name: quality[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert quality["steps"] == result["tokens_compared"] == len(a)
    assert 0 < len(quality["flips"]) == np.sum(a.argmax(1) != b.argmax(1))
    assert quality["worst_steps"][0]["kl"] == quality["max_kl"]
    assert result["candidate"]["dequantized"]


def test_our_engine_gives_those_figures_within_its_rounding(model, device):
    result = run_gate(model, **QUALITY, device=str(device), policy__weights__down="nvfp4")
    a, b = reference_logits(load_reference(model), result), reference_logits(with_nvfp4_down(model), result)
    for name in ("mean_kl", "relative_l2", "top10_overlap"):
        assert result["gates"]["quality"][name] == pytest.approx(figures(a, b)[name], rel=0.1)
    assert result["verdict"] == "reject"


def test_every_step_is_compared_once_at_any_batch_size(model, other_weights, device):
    engines = open_engine(model, device), open_engine(other_weights, device)
    prompts = [random_tokens(length, length) for length in (3, 70, 1, 16, 50, 9, 2, 33, 15, 5, 60)]
    sequences = [random_tokens(length, 100 + length) for length in (9, 7, 0, 1, 2, 8, 3, 3, 4, 5, 1)]
    tables = [compare_pairs([engines], prompts, sequences, batch_size)[0] for batch_size in (1, 4, 16)]
    expected = [(prompt, step) for prompt, each in enumerate(sequences) for step in range(len(each))]
    assert list(zip(tables[0].prompt, tables[0].step, strict=True)) == expected
    for table in tables[1:]:
        pd.testing.assert_frame_equal(table, tables[0], rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "value", "missed"),
    [
        ("min_top1_agreement", 1.0, "top1_agreement"),
        ("min_top10_overlap", 1.0, "top10_overlap"),
        ("max_mean_kl", 1e-4, "mean_kl"),
        ("max_relative_l2", 1e-3, "relative_l2"),
        ("max_abs_error", 1e-2, "max_abs_error"),
        ("max_abs_error", 100.0, None),
    ],
)
def test_each_limit_rejects_by_itself(model, limit, value, missed):
    limits = {"min_top1_agreement": 0.0, "min_top10_overlap": 0.0}
    limits |= {"max_mean_kl": 100.0, "max_relative_l2": 100.0, "max_abs_error": 100.0, limit: value}
    overrides = {f"gate__quality__{name}": each for name, each in limits.items()}
    result = run_gate(model, **QUALITY, **overrides, policy__weights__down="nvfp4")
    failed = [each["name"] for each in result["gates"]["quality"]["metrics"] if not each["passed"]]
    assert (result["verdict"], failed) == (("reject", [missed]) if missed else ("promote", []))
    assert not result["gates"]["tokens"]["passed"]


def test_a_fault_that_keeps_every_token_fails_quality_but_not_strict(model, monkeypatch):
    plant(monkeypatch, with_logits(lambda logits, _, phase: phase == "decode" and logits.mul_(1.25)))
    assert run_gate(model, **QUALITY)["verdict"] == "reject"
    strict = run_gate(model, gate__measure_quality=True)
    assert (strict["verdict"], strict["gates"]["quality"]["passed"]) == ("promote", False)


def test_a_rescoring_head_is_judged_on_what_it_returns(model):
    result = run_gate(model, **QUALITY, policy__head="certified_fp8", gate__quality__max_relative_l2=0.01)
    quality = result["gates"]["quality"]
    assert (result["verdict"], quality["top1_agreement"]) == ("reject", 1)
    assert any("keep their FP8 error" in note for note in result["notes"])


def test_intervals_resample_whole_prompts():
    means = np.random.default_rng(0).normal(10, size=100)
    steps = pd.DataFrame({"prompt": np.repeat(range(100), 50), "kl": np.repeat(means, 50)})
    half = 1.96 * means.std() / 10
    found = estimate_over_prompts(steps.kl, steps.prompt)
    expected = [means.mean() - half, means.mean() + half]
    assert [found.low, found.high - found.unseen] == pytest.approx(expected, abs=half / 8)
    assert estimate_over_prompts(steps.kl[:50], steps.prompt[:50]).high == pytest.approx(8 * means[0])


def test_a_figure_whose_interval_spans_its_limit_is_inconclusive(model):
    def judged(factor, texts=PROMPTS[:2]):
        lossy = QUALITY | {"policy__weights__down": "fp8_int4", "prompts__texts": texts}
        kl = run_gate(model, **lossy)["gates"]["quality"]["mean_kl"]
        return run_gate(model, **lossy, gate__quality__max_mean_kl=factor * kl)

    assert judged(20)["verdict"] == "promote"
    for near in (judged(1.05), judged(1.5, PROMPTS[:1] * 16)):
        assert (near["verdict"], verdict_word(near)) == ("reject", "inconclusive")
        assert "The 95% interval of mean KL" in near["summary"]
    assert verdict_word(judged(0.9)) == "reject"


def swap_second_and_third(logits, positions, phase):
    best = logits.topk(3)
    logits.scatter_(1, best.indices, best.values[:, [0, 2, 1]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "k", "limit", "verdict"),
    [
        (swap_second_and_third, 1, 0.1, "promote"),
        (swap_second_and_third, 12, 100.0, "reject"),
        (lambda logits, *_: logits.add_(0.2), 12, 0.25, "promote"),
        (lambda logits, *_: logits.add_(0.2), 12, 0.15, "reject"),
    ],
)
def test_the_top_k_check_sees_order_and_scores(model, monkeypatch, edit, k, limit, verdict):
    plant(monkeypatch, with_logits(edit))
    result = run_gate(model, gate__top_k__k=k, gate__top_k__max_score_error=limit)
    assert (result["verdict"], result["gates"]["tokens"]["passed"]) == (verdict, True)


def test_the_prefill_check_sees_a_fault_in_one_phase(model, monkeypatch, device):
    settings = {"gate__prefill__enabled": True, "device": str(device), "generation__batch_size": 2}
    assert run_gate(model, **settings)["verdict"] == "promote"
    plant(monkeypatch, with_logits(lambda logits, _, phase: phase == "decode" and logits.mul_(1.25)))
    result = run_gate(model, **settings)
    assert result["verdict"] == "reject"
    assert result["gates"]["prefill"]["relative_l2"] == pytest.approx(0.25, abs=0.01)


def test_the_prefill_check_needs_something_to_decode(model, tmp_path):
    (tmp_path / "ids.jsonl").write_text("[5]\n")
    with pytest.raises(InputError, match="two tokens or more"):
        run_gate(model, gate__prefill__enabled=True, prompts__file=str(tmp_path / "ids.jsonl"))


def test_the_noise_floor_measures_both_sides_against_fp32(model, device):
    settings = {"policy__weights__down": "nvfp4", "generation__max_new_tokens": 12, "device": str(device)}
    result = run_gate(model, **settings, gate__noise_floor=True, gate__tie_margin=100.0)
    a, b = reference_logits(load_reference(model), result), reference_logits(with_nvfp4_down(model), result)
    floor, explanation = result["noise_floor"], result["explanation"]
    assert floor["candidate"]["mean_kl"] == pytest.approx(figures(a, b)["mean_kl"], rel=0.1)
    assert 0 < floor["baseline"]["mean_kl"] < floor["candidate"]["mean_kl"] / 20
    assert 0 < floor["margin"] < 2 * floor["baseline"]["max_abs_error"]
    assert (explanation["kind"], explanation["tie_margin"]) == ("damage", floor["margin"])
    for flip in result["gates"]["quality"]["flips"]:
        assert flip["kind"] == ("near_tie" if flip["margin"] <= floor["margin"] else "damage")
    assert (result["verdict"], result["gates"]["quality"]["decides"]) == ("reject", False)


def test_an_fp32_baseline_has_no_noise_to_class_flips_by(model):
    result = run_gate(model, model__engine="transformers", policy__head="nvfp4", gate__noise_floor=True)
    assert (result["noise_floor"]["margin"], result["explanation"]["measured"]) == (0, False)
    assert any("no noise" in note for note in result["notes"])


@pytest.mark.slow
def test_experts_are_gated_quantized(tmp_path):
    folder = write_checkpoint(tmp_path, "mixtral", num_hidden_layers=1, num_local_experts=4)
    policy = {"policy__weights__gate_up": "block_fp8", "policy__weights__down": "block_fp8"}
    result = run_gate(folder, **QUALITY, **policy, model__engine="transformers")
    assert result["gates"]["quality"]["mean_kl"] > 1e-5
    assert result["gates"]["batch"]["passed"]
