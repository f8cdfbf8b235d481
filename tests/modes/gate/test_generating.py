"""Invariant sides generate wide, and share a pass with the comparison. Nothing may hide in that."""

import shutil
from collections import Counter

import pytest
import torch
from support.planted import plant, run_gate, settings_for, with_logits, with_steps
from support.tiny import edit_json, write_variant

from gates.compare import divergence
from gates.engines.engine import Engine
from gates.engines.protocols import Step
from gates.modes.gate import generating
from gates.sides import loading
from gates.sides.job import open_job

TEXTS = [f"{count} times {'7' * count}" for count in range(1, 8)]
SMALL = {"prompts__texts": TEXTS, "generation__batch_size": 2, "generation__max_new_tokens": 8}
GATES = pytest.mark.parametrize("gate", ["strict", "quality"])


@pytest.fixture
def wide(monkeypatch):
    monkeypatch.setitem(loading.WIDTHS, "cpu", (5, 3))


def outputs(result):
    quality = result["gates"]["quality"]
    flips = [(each["prompt"], each["step"], each["margin"]) for each in quality.get("flips", [])]
    prompts = [
        [each[key] for key in ("baseline_tokens", "candidate_tokens", "divergence")]
        for each in result["prompts"]
    ]
    return result["verdict"], result["tokens_compared"], prompts, flips, quality["mean_kl"] or 0


def test_margins_need_no_second_pass_and_are_those_of_one(model, monkeypatch, device):
    settings = SMALL | {
        "policy__weights__down": "nvfp4",
        "device": str(device),
        "gate__cache_baseline": False,
    }
    with monkeypatch.context() as patch:
        patch.delattr(Engine, "score")
        kept = [each["divergence"] for each in run_gate(model, **settings)["prompts"]]
    assert any(each and each["margin"] for each in kept)
    monkeypatch.setattr(divergence, "KEPT_LOGITS", 1)
    assert kept == [each["divergence"] for each in run_gate(model, **settings)["prompts"]]


@pytest.mark.slow
@GATES
def test_the_result_is_that_of_separate_narrow_passes(model, wide, monkeypatch, gate, device, tmp_path):
    settings = SMALL | {"gate__name": gate, "policy__weights__down": "nvfp4", "device": str(device)}
    answers = [each["baseline_tokens"] for each in run_gate(model, **settings)["prompts"]]
    folder = shutil.copytree(model, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[answers[0][0], answers[2][3], answers[4][5]])
    *quick, kl = outputs(result := run_gate(folder, **settings))
    assert result["gates"]["batch"]["passed"]
    assert 0 < result["gates"]["tokens"]["matching_prompts"] < len(TEXTS)
    plant(monkeypatch, lambda engine: setattr(engine, "invariant", False))
    *plain, plain_kl = outputs(run_gate(folder, **settings))
    assert (quick, kl) == (plain, pytest.approx(plain_kl, rel=1e-9))


@pytest.mark.slow
@GATES
def test_the_experts_of_the_pass_itself_are_those_of_a_second_one(wide, monkeypatch, gate, device, tmp_path):
    write_variant(tmp_path, "qwen3_moe", num_hidden_layers=2)
    settings = SMALL | {"gate__name": gate, "policy__weights__qkv": "nvfp4", "device": str(device)}
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "routes", lambda *_: pytest.fail("a second pass ran"))
        routing = run_gate(tmp_path, **settings)["routing"]
    assert routing["differing"] > 0
    plant(monkeypatch, lambda engine: setattr(engine, "invariant", False))
    assert run_gate(tmp_path, **settings)["routing"] == routing


def test_a_side_that_keeps_the_tokens_runs_each_step_once(model, wide, monkeypatch):
    seen, widths = Counter(), set()

    def count(logits, positions, phase):
        seen.update(positions.tolist())
        widths.add(len(logits))

    plant(monkeypatch, with_logits(count))
    settings = SMALL | {"generation__stop_at_eos": False, "policy__weights__down": "lossless12"}
    result = run_gate(model, **settings | {"generation__max_new_tokens": 30}, gate__name="quality")
    assert (result["verdict"], max(widths)) == ("promote", 5)
    longest = max(len(each["prompt_tokens"]) for each in result["prompts"])
    assert seen[longest + 8] == len(TEXTS)  # past all that the checks run


@pytest.mark.slow
@GATES
@pytest.mark.parametrize("side", ["baseline", "candidate"])
def test_a_side_that_differs_only_in_a_wide_batch_is_rejected(model, wide, monkeypatch, gate, side, tmp_path):
    """It is the same alone and at generation.batch_size, so the batch check's own rows pass."""
    monkeypatch.setenv("GATES_CACHE_DIR", str(tmp_path))
    settings = SMALL | {"gate__name": gate, "gate__cache_baseline": True}
    plant(monkeypatch, with_logits(lambda logits, *_: len(logits) <= 2 and logits[:, 3].sub_(1e-3)), side)
    result = run_gate(model, **settings)
    batch = result["gates"]["batch"]
    assert (result["verdict"], batch["bit_identical"], batch[side]["relative_l2"]) == ("reject", False, 0)
    assert "at a batch of 5, have other bits" in result["summary"]
    assert any(tmp_path.glob("baselines/*")) == (side == "candidate")
    monkeypatch.setitem(loading.WIDTHS, "cpu", ())
    assert run_gate(model, **settings)["verdict"] == "promote"


def when_fed_its_own(edit):
    """A change for `plant`: `edit` alters the steps that take the very tokens which the last one gave."""

    def change(engine):
        open_session = engine.open

        def opening(*arguments):
            session, last = open_session(*arguments), [None]
            decode = session.decode

            def decoding(slots, tokens, tap=None):
                own, step = tokens is last[0], decode(slots, tokens, tap)
                last[0] = step.tokens
                return step._replace(logits=edit(step.logits)) if own else step

            session.decode = decoding
            return session

        engine.open = opening

    return change


def test_a_candidate_that_breaks_only_in_its_own_generation_is_rejected(model, monkeypatch):
    monkeypatch.setattr(generating, "SPOT_TOKENS", 1)  # so that the second row is a filler
    assert run_gate(model, **SMALL, gate__name="quality")["verdict"] == "promote"
    plant(monkeypatch, when_fed_its_own(lambda logits: logits * 2))
    result = run_gate(model, **SMALL, gate__name="quality")
    assert (result["verdict"], result["gates"]["quality"]["passed"]) == ("reject", True)
    assert "other bits than its own generation" in result["summary"]


def test_a_flip_that_its_own_generation_does_not_repeat_is_rejected(model, monkeypatch):
    flips = [True]

    def flip_once(step, positions, phase):
        if max(positions) == 30 and flips and flips.pop():
            return Step(step.logits, torch.where(torch.tensor(positions) == 30, step.tokens ^ 1, step.tokens))
        return step

    plant(monkeypatch, with_steps(flip_once))
    settings = SMALL | {"generation__max_new_tokens": 30, "generation__stop_at_eos": False}
    result = run_gate(model, **settings, gate__name="quality")
    assert (result["verdict"], result["gates"]["quality"]["passed"]) == ("reject", True)
    assert "left to itself, it chooses other tokens" in result["summary"]


def test_the_batch_widens_as_far_as_the_memory_allows(model, wide, monkeypatch):
    def widest(free, **overrides):
        monkeypatch.setattr(loading, "free_bytes", lambda device: free)
        job = open_job(settings_for(model, **SMALL | overrides), model)
        return loading.widest_batch(job.sides, job.workload)

    # A row of 2,000 tokens takes 0.5 MB on each side, and half of the memory is left alone.
    long = {"generation__max_new_tokens": 2000}
    assert [widest(free * 10**6, **long) for free in (1, 8, 12)] == [2, 3, 5]
    assert widest(10**9, prompts__texts=TEXTS[:4]) == 4
    assert widest(10**9, generation__batch_size=6) == 6
