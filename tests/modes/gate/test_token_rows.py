"""Rows of the embedding and the head that no prompt reaches, each fault beside its healthy twin."""

import shutil

import pytest
import torch
from support.planted import run_gate
from support.tiny_quantized import edit_tensors

from gates.formats.registry import find_format
from gates.modes.gate.differences.token_rows import wrong_rows

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UNREACHED, PADDING = 200, 300


def zeroed(*rows):
    return lambda weight: weight.index_fill(0, torch.tensor(rows), 0)


def differences(baseline, candidate, **overrides):
    result = run_gate(baseline, policy__checkpoint=str(candidate), **overrides)
    reached = {
        token for each in result["prompts"] for token in each["prompt_tokens"] + each["baseline_tokens"]
    }
    assert UNREACHED not in reached
    assert result["gates"]["tokens"]["passed"]
    assert (result["verdict"] == "promote") == (not result["gates"]["artifact"]["differences"])
    return [(each["name"], each["summary"]) for each in result["gates"]["artifact"]["differences"]]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["gates", "transformers"])
@pytest.mark.parametrize(("tensor", "word"), [(EMBEDDING, "embedding"), (HEAD, "head")])
def test_a_zeroed_row_is_named_unless_it_is_padding(model, tmp_path, engine, tensor, word):
    folder = shutil.copytree(model, tmp_path / "copy")
    edit_tensors(folder, {tensor: zeroed(PADDING)})
    assert differences(model, folder, model__engine=engine) == []
    edit_tensors(folder, {tensor: zeroed(UNREACHED)})
    ((name, summary),) = differences(model, folder, model__engine=engine)
    assert name == "token_rows"
    assert f"{word} is far from the baseline's for 1 token, first {UNREACHED} " in summary


def test_an_untrained_row_may_be_filled_in(model, tmp_path):
    untrained = shutil.copytree(model, tmp_path / "untrained")
    edit_tensors(untrained, {EMBEDDING: zeroed(UNREACHED), HEAD: zeroed(UNREACHED)})
    filled = shutil.copytree(untrained, tmp_path / "filled")

    def mean_row(weight):
        return weight.index_copy(0, torch.tensor([UNREACHED]), weight.mean(0, keepdim=True))

    edit_tensors(filled, {EMBEDDING: mean_row, HEAD: mean_row})
    assert differences(untrained, filled) == []


def rotated(rows):
    return rows @ torch.linalg.qr(torch.randn(256, 256, generator=torch.Generator().manual_seed(1))).Q


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.clone(),
        lambda rows: find_format("int8").quantize(rows.bfloat16()).dequantize(),
        lambda rows: find_format("nvfp4").quantize(rows.bfloat16()).dequantize(),
        rotated,
        lambda rows: rotated(rows * torch.linspace(0.5, 4, 256)),
    ],
    ids=["same", "int8", "nvfp4", "rotated", "rotated with a norm's weight folded in"],
)
def test_rows_are_held_against_the_reached_ones(change):
    random = torch.Generator().manual_seed(0)
    rows = torch.randn(5000, 256, generator=random) * (0.5 + torch.rand(5000, 1, generator=random))
    changed, reached = change(rows), torch.arange(40)
    assert not wrong_rows(rows, changed, reached).any()
    changed[100], changed[4999] = 0, 5 * changed[4999]
    assert wrong_rows(rows, changed, reached).nonzero().flatten().tolist() == [100, 4999]
