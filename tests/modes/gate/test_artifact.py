"""The candidate's own files, each fault beside its healthy twin. The weights are always the baseline's."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.gguf_writer import write_gguf
from support.planted import run_gate, settings_for
from support.tiny import CHAT_TEMPLATE, EOS, edit_json

from gates.common.errors import InputError
from gates.launch.merge import merge
from gates.launch.modes import fingerprints
from gates.report import print_run, write_run
from gates.results.result import read_result
from gates.sides.side import Side

TURN, LETTER = 3, 70
ENGINES = ["gates", "transformers"]


@pytest.fixture
def original(model, tmp_path):
    """With a second end token, which only generation_config.json lists."""
    folder = shutil.copytree(model, tmp_path / "original")
    edit_json(folder / "generation_config.json", eos_token_id=[EOS, TURN])
    return folder


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(Side, "load", lambda side: pytest.fail(f"the {side.name} was loaded"))


def against(original, candidate, **overrides):
    return run_gate(original, policy__checkpoint=str(candidate), **overrides)


def names(result):
    return [each["name"] for each in result["gates"]["artifact"]["differences"]]


def editing(file, **changes):
    return lambda folder: edit_json(folder / file, **changes)


def removing(*files):
    return lambda folder: [(folder / file).unlink() for file in files]


def template(text):
    return lambda folder: (folder / "chat_template.jinja").write_text(text)


def drop_merge(folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    edit_json(folder / "tokenizer.json", model=model | {"merges": model["merges"][1:]})


def lose_added_token(folder):
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    edit_json(folder / "tokenizer.json", added_tokens=[each for each in added if each["id"] != TURN])


def move_template(folder):
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", chat_template="{# moved #}" + CHAT_TEMPLATE)


def move_end_tokens(folder):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", eos_token_id=[TURN, EOS])


def hide_end_token(folder):
    """vLLM does not look for it there."""
    edit_json(folder / "generation_config.json", eos_token_id=EOS)
    edit_json(folder / "config.json", eos_token_id=[EOS, TURN])


FAULTS = {
    "no template": (removing("chat_template.jinja"), "chat_template", "has no chat template"),
    "another role": (template(CHAT_TEMPLATE.replace("assistant", "bot")), "chat_template", '"bot'),
    "only with tools": (template(CHAT_TEMPLATE + "{{ '!' if tools }}"), "chat_template", "with tools"),
    "no system role": (
        template("{{ raise_exception('no') if messages[0].role == 'system' }}" + CHAT_TEMPLATE),
        "chat_template",
        "refuses (no)",
    ),
    "a merge": (drop_merge, "tokenizer", '" t'),
    "an added token": (lose_added_token, "tokenizer", "<|turn|>"),
    "no start token": (editing("tokenizer.json", post_processor=None), "start_token", "baseline's [1, …]"),
    "no generation config": (removing("generation_config.json"), "lost_end_token", "3 <|turn|>"),
    "a hidden end token": (hide_end_token, "lost_end_token", "3 <|turn|>"),
    "an ordinary end": (editing("config.json", eos_token_id=[EOS, LETTER]), "added_end_token", "70 c"),
    "context": (editing("config.json", max_position_embeddings=2048), "context", "2,048 tokens, and the"),
    "penalty": (editing("generation_config.json", repetition_penalty=1.1), "penalties", "=1.1 where"),
    "cap": (editing("generation_config.json", max_new_tokens=20), "max_new_tokens", "=20"),
}
TWINS = {
    "the template in another file": move_template,
    "the end tokens in another file": move_end_tokens,
    "a special end token more": editing("generation_config.json", eos_token_id=[0, EOS, TURN]),
    "a longer context": editing("config.json", max_position_embeddings=8192),
    "a neutral penalty": editing("generation_config.json", repetition_penalty=1.0, temperature=1.0),
    "another pad token": editing("tokenizer_config.json", pad_token="<|end|>", padding_side="left"),
    "float16 that fits": editing("config.json", dtype="float16"),
}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_difference_rejects_before_any_weights_load(fault, engine, original, copy, no_weights):
    change, name, shown = FAULTS[fault]
    change(copy)
    result = against(original, copy, model__engine=engine)
    assert (result["verdict"], names(result), result["control"]) == ("reject", [name], False)
    assert shown in result["summary"]
    assert f"gate.allow=[{name}]" in result["summary"]


@pytest.mark.slow
@pytest.mark.parametrize("twin", TWINS)
def test_the_same_behaviour_in_other_files_passes_in_silence(twin, original, copy):
    TWINS[twin](copy)
    result = against(original, copy, prompts__chat=True)
    assert (result["verdict"], names(result), result["warnings"]) == ("promote", [], [])


def test_a_difference_that_only_this_runs_prompts_show(original, copy, no_weights):
    template(CHAT_TEMPLATE.replace("message.content", "message.content | replace('river', 'lake')"))(copy)
    assert "prompts.texts[0]: " in against(original, copy, prompts__chat=True)["summary"]


def test_an_allowed_difference_is_listed_and_is_no_control(original, copy):
    assert against(original, copy)["control"]
    removing("chat_template.jinja")(copy)
    result = against(original, copy, gate__allow=["chat_template", "context"])
    assert (result["verdict"], result["control"]) == ("promote", False)
    assert "Control" not in result["summary"]
    assert result["gates"]["artifact"]["allowed"] == ["chat_template"]
    assert "has no chat template" in result["warnings"][0]


def test_allowing_one_difference_hides_no_other(original, copy, no_weights):
    faults = ["another role", "a merge", "no start token", "a hidden end token", "an ordinary end"]
    faults += ["context", "penalty", "cap"]
    for fault in faults:
        FAULTS[fault][0](copy)
    every = {FAULTS[fault][1] for fault in faults}
    for name in every:
        result = against(original, copy, gate__allow=sorted(every - {name}))
        assert (result["verdict"], set(names(result))) == ("reject", every)


def test_an_unknown_name_is_bad_input(model, no_weights):
    with pytest.raises(InputError, match=r"gate.allow=template is not valid.*chat_template"):
        run_gate(model, gate__allow=["template"])
    with pytest.raises(InputError, match=r"own name.*truncation.*towers"):
        run_gate(model, gate__allow=["unchecked"])


CUT = {"max_length": 512, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
UNCHECKED = {
    "missing_tokenizer": (
        removing("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
        "has no tokenizer",
    ),
    "truncation": (editing("tokenizer.json", truncation=CUT), "truncates at 512"),
    "sampling_defaults": (editing("generation_config.json", temperature=0.5), "temperature=0.5"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNCHECKED)
def test_what_cannot_be_checked_stops_every_gate_until_its_own_name_is_allowed(name, original, copy):
    change, words = UNCHECKED[name]
    change(copy)
    for gate in ("strict", "quality", "release"):
        result = against(original, copy, gate__name=gate, gate__allow=sorted(UNCHECKED.keys() - {name}))
        assert (result["verdict"], names(result), words in result["summary"]) == ("reject", [name], True)
    allowed = against(original, copy, gate__allow=[name])
    assert (allowed["verdict"], allowed["control"]) == ("promote", False)
    assert [words in each for each in allowed["warnings"]] == [True]


def test_two_sides_without_a_tokenizer_differ_only_in_what_they_have(original, copy, tmp_path):
    for folder in (original, copy):
        UNCHECKED["missing_tokenizer"][0](folder)
    (file := tmp_path / "ids.jsonl").write_text('{"tokens": [5, 6, 7]}')
    given = {"prompts__texts": [], "prompts__file": str(file)}
    assert against(original, copy, **given)["verdict"] == "promote"
    template(CHAT_TEMPLATE)(copy)
    assert names(against(original, copy, **given)) == ["chat_template"]


NO_TEMPLATE = {"tokenizer.chat_template": None}
UNKNOWN = {"tokenizer.ggml.pre": "falcon"}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("metadata", "expected", "verdict"),
    [
        ({}, [], "promote"),
        ({"tokenizer.ggml.eos_token_id": 0}, [], "promote"),  # <|end|> ends by its name
        (NO_TEMPLATE, ["chat_template"], "reject"),
        ({"tokenizer.ggml.add_bos_token": False}, ["start_token"], "reject"),
        ({"tokenizer.ggml.eot_token_id": LETTER}, ["added_end_token"], "reject"),
        ({"llama.context_length": 512}, ["context"], "reject"),
        (UNKNOWN, ["unknown_tokenizer"], "reject"),
        (UNKNOWN | NO_TEMPLATE, ["unknown_tokenizer", "chat_template"], "reject"),
    ],
)
def test_a_gguf_file(metadata, expected, verdict, engine, model, tmp_path):
    result = against(model, write_gguf(model, tmp_path / "a.gguf", metadata=metadata), model__engine=engine)
    assert (names(result), result["verdict"]) == (expected, verdict)


def test_a_gguf_file_loses_an_end_token_that_has_no_known_name(original, tmp_path):
    assert names(against(original, write_gguf(original, tmp_path / "a.gguf"))) == ["lost_end_token"]
    kept = write_gguf(original, tmp_path / "b.gguf", metadata={"tokenizer.ggml.eot_token_id": TURN})
    assert names(against(original, kept)) == []


def edit_tensors(folder, change):
    tensors = {name: change(name, each) for name, each in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_float16_overflow_between_two_breakpoints(engine, original, copy):
    """Powers of two move from `down` to `up`: the logits keep their bits, and only the product overflows."""
    factors = {"up_proj": 2.0**13, "down_proj": 2.0**-13}
    edit_tensors(copy, lambda name, tensor: tensor * factors.get(name.split(".")[-2], 1))
    assert against(original, copy, model__engine=engine)["verdict"] == "promote"
    edit_json(copy / "config.json", dtype="float16")
    result = against(original, copy, model__engine=engine)
    assert (result["verdict"], names(result)) == ("reject", ["float16"])
    assert "the input of down in layer 0" in result["summary"]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("wider", ["candidate", "baseline"])
def test_a_padded_vocabulary_is_the_same_model(wider, engine, original, copy):
    padded = copy if wider == "candidate" else original
    pad = torch.nn.functional.pad
    edit_tensors(padded, lambda _, tensor: pad(tensor, (0, 0, 0, 19)) if len(tensor) == 301 else tensor)
    edit_json(padded / "config.json", vocab_size=320)
    result = against(original, copy, model__engine=engine, gate__measure_quality=True)
    assert (result["verdict"], result["warnings"]) == ("promote", [])
    assert result["gates"]["quality"]["top1_agreement"] == 1


@pytest.mark.parametrize("mode", ["gate", "search"])
def test_an_early_rejection_is_a_whole_result(mode, original, copy, tmp_path, no_weights, capsys):
    removing("chat_template.jinja")(copy)
    UNCHECKED["truncation"][0](copy)
    result, folder = against(original, copy, mode=mode, gate__allow=["truncation"]), tmp_path / "run"
    folder.mkdir()
    write_run(result, folder)
    print_run(result)
    assert read_result(folder / "result.json") == result
    assert result["verdict"] == "reject"
    assert [result["gates"][name]["passed"] for name in ("tokens", "batch", "quality", "throughput")] == [
        None
    ] * 4
    assert (len(result["prompts"]), result["candidate"]["checkpoint"]) == (3, str(copy))
    files = [(folder / name).read_text() for name in ("summary.md", "report.html", "junit.xml")]
    for text in (capsys.readouterr().out, *files):
        assert "Warning:" in text
        assert "truncates" in text
    if mode == "gate":
        assert merge([folder], tmp_path / "merged") == 1
        summary = (tmp_path / "merged" / "summary.md").read_text()
        assert "Warning:" in summary
        assert "never" not in summary


@pytest.mark.parametrize("fault", ["no template", "another role", "a merge"])
def test_resume_sees_the_candidates_files_and_tokens_files_do_not(fault, original, copy):
    settings = settings_for(original, policy__checkpoint=str(copy))
    before = fingerprints(settings)
    FAULTS[fault][0](copy)
    assert [key for key, value in fingerprints(settings).items() if value != before[key]] == ["tokenizers"]
