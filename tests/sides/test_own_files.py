"""A candidate's sampling defaults, special tokens and template, each fault beside its healthy twin."""

import json
import shutil

import gguf
import pytest
from support.gguf_writer import write_gguf
from support.planted import settings_for
from support.tiny import CHAT_TEMPLATE, edit_json, make_tokenizer

from gates.sides.job import open_job
from gates.sides.own_files import file_differences

TAGS = ["<think>", "<tool_call>", "<|fim_prefix|>", "<|begin_of_thought|>", "<|reasoning|>", "<unused0>"]
CALLS = (
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function.arguments | tojson }}{% endfor %}"
)
TEMPLATE = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{# <|reasoning|> #}"
TEMPLATE += CHAT_TEMPLATE.replace("<|end|>", f"{CALLS}<|end|>")
SAMPLING = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    folder, tokenizer = shutil.copytree(model, tmp_path_factory.mktemp("tags") / "a"), make_tokenizer()
    tokenizer.add_tokens(TAGS)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    edit_json(folder / "generation_config.json", do_sample=True, **SAMPLING)
    return folder


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def differences(baseline, candidate):
    job = open_job(settings_for(baseline, policy__checkpoint=str(candidate)), candidate.parent)
    return {each["name"]: each["summary"] for each in file_differences(job)}


def assert_only(found, name, words):
    assert list(found) == ([name] if name else [])
    assert words in found.get(name, "")


def sampled(original, path, **settings):
    metadata = {f"general.sampling.{key}": value for key, value in settings.items()}
    return write_gguf(original, path, metadata=metadata)


@pytest.mark.parametrize(
    ("declared", "name", "words"),
    [
        ({}, None, ""),
        ({"temp": 0.6, "top_k": 20}, None, ""),  # as the converter writes it, in fp32 and with no penalty
        ({"penalty_repeat": 1.05, "top_p": 1.0}, None, ""),
        ({"temp": 5.0}, "sampling_defaults", "temperature=5.0 where the baseline has 0.6"),
        ({"min_p": 0.5}, "sampling_defaults", "min_p=0.5 where"),
        ({"mirostat": 2}, "sampling_defaults", "mirostat=2"),
        ({"xtc_probability": 0.5}, "sampling_defaults", "xtc_probability=0.5"),
        ({"sequence": "temperature"}, "sampling_defaults", "sequence=temperature"),
        ({"penalty_repeat": 2.0}, "penalties", "repetition_penalty=2.0 where the baseline has 1.05"),
    ],
)
def test_what_a_gguf_file_declares_is_held_against_the_folder(declared, name, words, original, tmp_path):
    assert_only(differences(original, sampled(original, tmp_path / "a", **declared)), name, words)


def test_between_gguf_files_a_missing_setting_is_llama_cpps(original, tmp_path):
    plain = sampled(original, tmp_path / "a")
    assert differences(plain, sampled(original, tmp_path / "b", temp=0.8)) == {}
    found = differences(sampled(original, tmp_path / "c", temp=1.0), plain)
    assert_only(found, "sampling_defaults", "temperature=0.8 where the baseline has 1.0")


def test_a_folder_must_keep_what_a_gguf_baseline_declares(model, tmp_path):
    assert differences(sampled(model, tmp_path / "a"), model) == {}
    assert_only(
        differences(sampled(model, tmp_path / "b", temp=0.6), model), "sampling_defaults", "temperature"
    )


def retyped(original, path, token, kind, **more):
    fields = gguf.GGUFReader(write_gguf(original, path)).fields
    tokens, types = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    types[tokens.index(token)] = int(gguf.TokenType[kind])
    return write_gguf(original, path.with_suffix(".b"), metadata={"tokenizer.ggml.token_type": types}, **more)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("token", "kind", "vanishes"),
    [
        *((token, "CONTROL", True) for token in ("<think>", "<tool_call>", "<|begin_of_thought|>", "~")),
        ("~", "UNUSED", True),
        *((token, "CONTROL", False) for token in ("<|fim_prefix|>", "<|reasoning|>", "<unused0>")),
        ("<think>", "USER_DEFINED", False),
    ],
)
def test_a_token_that_turns_control_in_a_gguf_file(token, kind, vanishes, original, tmp_path):
    found = differences(original, retyped(original, tmp_path / "a", token, kind))
    assert_only(found, *(("special_tokens", f" {token},") if vanishes else (None, "")))


def test_control_tokens_are_read_from_a_file_whose_splitting_is_unknown(original, tmp_path):
    path = retyped(original, tmp_path / "a", "<think>", "CONTROL", pre="falcon")
    assert "<think>" in differences(original, path)["special_tokens"]


@pytest.mark.parametrize(
    ("token", "vanishes"), [("<think>", True), ("<|reasoning|>", True), ("<unused0>", False)]
)
@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json"])
def test_a_token_that_turns_special_in_a_folder(file, token, vanishes, original, copy):
    if file == "tokenizer.json":
        added = json.loads((copy / file).read_text())["added_tokens"]
        flagged = [each | {"special": each["special"] or each["content"] == token} for each in added]
        edit_json(copy / file, added_tokens=flagged)
    else:
        edit_json(copy / file, pad_token=token)
    assert_only(differences(original, copy), *(("special_tokens", token) if vanishes else (None, "")))


def test_a_tokenizer_that_has_lost_its_decoder(original, copy):
    assert differences(original, copy) == {}
    edit_json(copy / "tokenizer.json", decoder={"type": "Fuse"})
    assert_only(differences(original, copy), "detokenizer", "decodes the ids")


@pytest.mark.parametrize(
    ("old", "new", "where"),
    [
        ("message.tool_calls or []", "(message.tool_calls or [])[:]", None),
        ("message.tool_calls or []", "(message.tool_calls or [])[:1]", "three calls in a turn"),
        ("message.tool_calls or []", "(message.tool_calls or [])[:9 * (loop.index < 3)]", "a call after a"),
        ("tools or []", "(tools or [])[:1]", "two tools"),
        ("tools or []", "(tools or [])[:9 * (messages[-1].role != 'tool')]", "a tool's call and result"),
        (
            "message.tool_calls or []",
            "(message.tool_calls or [])[:9 * (messages[-1].role == 'tool')]",
            "a que",
        ),
    ],
)
def test_a_template_is_tried_with_several_tools_and_calls(old, new, where, original, copy):
    (copy / "chat_template.jinja").write_text(TEMPLATE.replace(old, new))
    assert_only(differences(original, copy), where and "chat_template", where or "")
