import random

import pytest
import torch
from support import tiny
from support.driving import open_engine
from support.planted import plant, run_gate, with_logits, with_steps
from support.tiny import write_checkpoint

from gates.engines.protocols import Step
from gates.modes.gate.checks.batch import STEPS, batch_rows, batch_side


def one_bit(logits, positions, phase):
    if len(logits) > 1:
        logits[-1, 3] = torch.nextafter(logits[-1, 3], logits[-1, 3] + 1)


def scaled(logits, positions, phase):
    if len(logits) > 1:
        logits *= 1.2


def runner_up_wins(logits, positions, phase):
    if len(logits) > 1:
        best = logits[0].topk(2)
        logits[0, best.indices[1]] = best.values[0] + 1e-3


def on_a_new_page(logits, positions, phase):
    if len(logits) > 1:
        logits[positions == 16] *= 2


def worst_token(step, positions, phase):
    return Step(step.logits, step.logits.argmin(1))


def loose(change):
    def without_promise(engine):
        engine.invariant = False
        change(engine)

    return without_promise


def test_our_kernels_are_bit_identical(model, device):
    batch = run_gate(model, device=str(device), policy__weights__down="block_fp8")["gates"]["batch"]
    assert (batch["passed"], batch["bit_identical"]) == (True, True)
    assert batch["candidate"]["graph_replays"] == (STEPS - 1 if device.type == "cuda" else None)


@pytest.mark.slow
@pytest.mark.parametrize("side", ["baseline", "candidate"])
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (with_logits(one_bit), "changes bits"),
        (loose(with_logits(scaled)), "relative L2 of 0.2"),
        (loose(with_logits(runner_up_wins)), "changes an argmax"),
        (loose(with_logits(on_a_new_page)), "relative L2 of 1"),
        (with_steps(worst_token), "sampler"),
        (lambda engine: setattr(engine, "graphs", True), "no CUDA graph"),
    ],
)
def test_a_planted_fault_rejects_with_one_prompt_at_batch_size_1(model, monkeypatch, side, change, problem):
    plant(monkeypatch, change, side)
    result = run_gate(model, prompts__texts=["a"], generation__batch_size=1, generation__max_new_tokens=2)
    batch = result["gates"]["batch"]
    assert (result["verdict"], batch["passed"]) == ("reject", False)
    assert [name for name in ("baseline", "candidate") if not batch[name]["passed"]] == [side]
    assert len(batch[side]["problems"]) == 1
    assert problem in result["summary"]


def test_kernels_that_promise_nothing_may_differ_in_a_bit(model, monkeypatch):
    plant(monkeypatch, loose(with_logits(one_bit)))
    batch = run_gate(model)["gates"]["batch"]
    assert (batch["passed"], batch["bit_identical"]) == (True, False)


@pytest.mark.slow
def test_vendor_kernels_are_shown_not_to_be_invariant(device, tmp_path):
    """cuBLAS splits a long sum by the number of rows, so one matrix is long."""
    tiny.write_checkpoint(tmp_path, hidden_size=768, intermediate_size=8192, num_hidden_layers=1)
    result = run_gate(tmp_path, policy__kernels="vendor", device=str(device), generation__batch_size=33)
    assert result["gates"]["batch"]["baseline"]["bit_identical"]
    assert not result["gates"]["batch"]["candidate"]["bit_identical"]


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_rows_differ_fit_and_cross_a_page_whatever_the_prompts(device_type):
    draw = random.Random(0)
    for _ in range(300):
        context = draw.choice([17, 18, 20, 33, 600])
        lengths = [draw.choice([1, 14, 16, context - 1]) for _ in range(draw.choice([1, 2, 5]))]
        prompts = [[7] * length for length in lengths]
        rows = batch_rows(prompts, draw.choice([1, 2, 16, 40]), context, 50, torch.device(device_type))
        assert len({len(row) for row in rows}) >= 2
        assert all(0 < len(row) <= context - STEPS and max(row) < 50 for row in rows)
        assert any(16 in range(len(row) + 1, len(row) + STEPS) for row in rows), "in a replayed step"


def test_rows_that_cross_no_page_fail(model):
    side = batch_side(open_engine(model, "cpu"), [[4, 5], [6, 7, 8]], context=4096)
    assert side["problems"] == ["no row crossed a page boundary"]


@pytest.mark.parametrize("context", [8, 32])
def test_equal_prompts_at_the_end_of_the_context(tmp_path, device, context):
    folder = write_checkpoint(tmp_path, max_position_embeddings=context, num_hidden_layers=1)
    result = run_gate(
        folder,
        device=str(device),
        prompts__texts=["7" * (context - 3)] * 2,
        generation__max_new_tokens=2,
        gate__throughput__enabled=True,
        gate__prefill__enabled=True,
        gate__name="quality",
    )
    assert len(result["prompts"][0]["prompt_tokens"]) == context - 2
    assert result["verdict"] == "promote"
