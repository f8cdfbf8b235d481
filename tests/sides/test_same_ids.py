import json
from datetime import datetime

from support.gguf_writer import write_gguf
from support.tiny import CHAT_TEMPLATE, edit_json, make_tokenizer, open_path, write_checkpoint

from gates.sides.same_ids import TokenizerIds, id_differences


def names(ours, theirs, **options):
    return [each["name"] for each in id_differences(ours, TokenizerIds(theirs), [], **options)]


def test_a_template_may_print_any_of_the_dates():
    ours, theirs = make_tokenizer(), make_tokenizer()
    ours.chat_template = "{{ strftime_now('%d') }}" + CHAT_TEMPLATE
    theirs.chat_template = "02" + CHAT_TEMPLATE
    assert names(ours, theirs, dates=[datetime(2030, 1, 1), datetime(2030, 1, 2)]) == []
    assert names(ours, theirs, dates=[datetime(2030, 1, 1)]) == ["chat_template"]


def test_a_gguf_file_may_follow_the_rules_that_transformers_drops(tmp_path):
    """As in SmolLM2: tokenizer.json parts a digit from the space before it, and GPT2Tokenizer does not."""
    folder = write_checkpoint(tmp_path, num_hidden_layers=1)
    stored = json.loads((folder / "tokenizer.json").read_text())
    stored["model"]["vocab"]["Ġ2"] = len(stored["model"]["vocab"])
    stored["model"]["merges"].append(["Ġ", "2"])
    edit_json(folder / "tokenizer.json", model=stored["model"])
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    converted = open_path(write_gguf(folder, tmp_path / "a.gguf", pre="smollm")).tokenizer()
    assert names(open_path(folder).tokenizer(), converted, portable=True) == ["tokenizer"]

    steps = [{"type": "Digits", "individual_digits": True}, stored["pre_tokenizer"]]
    edit_json(folder / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    source = open_path(folder).tokenizer()
    assert names(source, converted, portable=True) == names(converted, source, portable=True) == []


def test_a_gguf_file_may_store_added_space_marks_as_spaces():
    ours, theirs = make_tokenizer(), make_tokenizer()
    ours.add_tokens(["▁" * 20])
    theirs.add_tokens([" " * 20])
    assert (names(ours, theirs, portable=True), names(ours, theirs)) == ([], ["tokenizer"])
