import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from support.gguf_writer import write_gguf
from support.planted import run_gate
from support.tiny import CHAT_TEMPLATE, edit_json, open_path, write_checkpoint

from gates.common.errors import InputError

CPU = torch.device("cpu")
FIRST = 282
"""The first row that the tiny tokenizer leaves free."""
TURNS = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<EOT>"]
TEXTS = [
    "</s>",
    "<eos>",
    "[EOS]",
    "[EOT]",
    "_<EOT>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
]
# The names to add -> those that end a generation.
NAMED = [
    ([*TURNS, "<|im_start|>"], [*TURNS, "<|end|>"]),
    (TEXTS, [*TEXTS, "<|end|>"]),
    (
        ["<|fim_prefix|>", "<|fim_pad|>", "<reponame>", "<|file_sep|>"],
        ["<|end|>", "<|fim_pad|>", "<reponame>", "<|file_sep|>"],
    ),
    (["<|return|>", "<|call|>"], ["<|return|>", "<|call|>"]),
    (["<|flush|>", "<|calls|>"], ["<|flush|>", "<|calls|>"]),
    (["</s>", "<|tool_response>"], ["<|end|>", "<|tool_response>"]),
]


def with_tokens(original, path, names):
    tokens = list(open_path(write_gguf(original, path)).vocabulary())
    tokens[FIRST : FIRST + len(names)] = names
    return write_gguf(original, path, metadata={"tokenizer.ggml.tokens": tokens})


@pytest.mark.slow
@pytest.mark.parametrize(("names", "ends"), NAMED)
def test_end_tokens_go_by_name_as_in_llama_cpp(names, ends, original, tmp_path):
    model = open_path(path := with_tokens(original, tmp_path / "a.gguf", names))
    assert model.end_tokens == {model.vocabulary()[name] for name in ends}
    if shutil.which("llama-tokenize"):
        log = subprocess.run(
            ["llama-tokenize", "-m", path, "-p", "a"], capture_output=True, check=True
        ).stderr
        assert model.end_tokens == set(map(int, re.findall(rb"EOG token += (\d+)", log)))


def test_an_ordinary_token_that_ends_by_its_name_is_no_alarm(copy, tmp_path):
    """Qwen's vocabulary holds `</s>` so."""
    model = json.loads((copy / "tokenizer.json").read_text())["model"]
    edit_json(copy / "tokenizer.json", model=model | {"vocab": model["vocab"] | {"</s>": FIRST}})
    converted = write_gguf(copy, tmp_path / "a.gguf")
    assert open_path(converted).end_tokens == {2, FIRST}
    for baseline, other in ((copy, converted), (converted, copy)):
        assert run_gate(baseline, policy__checkpoint=str(other))["gates"]["artifact"]["differences"] == []


def test_a_template_for_tools_is_read(original, tmp_path):
    path = write_gguf(original, tmp_path / "a.gguf", metadata={"tokenizer.chat_template.tool_use": "tools"})
    tokenizer = open_path(path).tokenizer()
    assert (tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[{}])) == (
        CHAT_TEMPLATE,
        "tools",
    )


def test_a_separate_scale_multiplies_its_matrix(original, tmp_path):
    scales = {"blk.1.attn_q.scale": 0.25, "blk.1.attn_q.input_scale": 0.5, "output.scale": 4.0}
    tensors = {name: torch.tensor([value]) for name, value in scales.items()}
    source, scaled = open_path(original), open_path(write_gguf(original, tmp_path / "a", tensors=tensors))
    for module, factor in (
        ("model.layers.1.self_attn.q_proj", 0.25),
        ("lm_head", 4),
        ("model.embed_tokens", 1),
    ):
        assert torch.equal(scaled.matrix(module, CPU).values, source.matrix(module, CPU).values * factor)


@pytest.mark.parametrize(("family", "serving_issues"), [("qwen2", ["ignored_scales"]), ("qwen3", [])])
def test_a_scale_that_llama_cpp_may_ignore_is_a_difference(family, serving_issues, tmp_path):
    write_checkpoint(tmp_path, family, num_hidden_layers=1)
    path = write_gguf(tmp_path, tmp_path / "a", tensors={"blk.0.ffn_down.scale": torch.tensor([2.0])})
    assert [each["name"] for each in open_path(path).serving_issues] == serving_issues


@pytest.mark.parametrize("part", ["scale", "input_scale"])
@pytest.mark.parametrize("value", [0.0, -1.0, np.nan, np.inf])
def test_a_bad_scale_is_refused_by_name(part, value, original, tmp_path):
    path = write_gguf(original, tmp_path / "a", tensors={f"blk.0.ffn_up.{part}": torch.tensor([value])})
    with pytest.raises(InputError, match=rf"blk.0.ffn_up.{part} in .* must be positive"):
        open_path(path)


@pytest.mark.slow
def test_a_version_1_tokens_file_holds_only_where_the_end_tokens_are_the_same(original, tmp_path):
    same, more = write_gguf(original, tmp_path / "a"), with_tokens(original, tmp_path / "b", ["<|eot_id|>"])
    file = tmp_path / "tokens.json"

    def against_version_1(path):
        run_gate(path, gate__save_baseline_tokens=str(file))
        edit_json(file, version=1)
        return run_gate(path, gate__baseline_tokens=str(file))

    assert against_version_1(same)["verdict"] == "promote"
    with pytest.raises(InputError, match=rf"end tokens \[2\], not llama.cpp's \[2, {FIRST}\].*save it again"):
        against_version_1(more)
