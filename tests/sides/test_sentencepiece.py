"""A SentencePiece model against its GGUF file, with the vocabulary that llama.cpp's converter writes."""

import io
import json
import shutil
import subprocess

import pytest
import sentencepiece
from support.gguf_writer import write_gguf
from support.tiny import edit_json, open_path, write_checkpoint

from gates.prompts import Request
from gates.sides.probes import HARD_TEXTS
from gates.sides.same_ids import TokenizerIds, id_differences

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ ' ' if loop.first }}[{{ m.role }}] {{ m.content }}"
    "{{ eos_token }}{% endfor %}"
)
PROMPT = Request("a prompt", messages=[{"role": "user", "content": "  one</s>two<s> three        four"}])
SIZE = 480


@pytest.fixture(scope="module")
def trained():
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*HARD_TEXTS[:5], "a user and an assistant"] * 3),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    return model.getvalue()


def convert(trained, folder, changes=None, **config):
    """The folder's tokenizer, and the GGUF file."""
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained)
    keys = {
        "model": "llama",
        "merges": None,
        "tokens": [pieces.id_to_piece(i) for i in range(SIZE)],
        "scores": [pieces.get_score(i) for i in range(SIZE)],
        "token_type": [2, 3, 3, *(6 if pieces.is_byte(i) else 1 for i in range(3, SIZE))],
    }
    keys |= changes(keys) if changes else {}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    write_checkpoint(folder, vocab_size=SIZE, num_hidden_layers=1)
    path = write_gguf(folder, folder / "a.gguf", metadata=metadata | {"tokenizer.chat_template": TEMPLATE})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    (folder / "tokenizer.model").write_bytes(trained)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "tokenizer_config.json").write_text("{}")
    edit_json(
        folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True, **config
    )
    return open_path(folder).tokenizer(), path


def names(ours, path):
    """They must be the same whichever side is the baseline."""
    theirs = open_path(path).tokenizer()
    forth, back = (
        [each["name"] for each in id_differences(a, TokenizerIds(b), [PROMPT], portable=True)]
        for a, b in ((ours, theirs), (theirs, ours))
    )
    assert forth == back
    return forth


@pytest.mark.slow
@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize("as_json", [True, False])
def test_a_healthy_file_raises_no_alarm(as_json, legacy, trained, tmp_path):
    ours, path = convert(trained, tmp_path, legacy=legacy)
    if as_json:
        ours.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = ours.apply_chat_template(PROMPT.messages, tokenize=False)
    found = open_path(path).tokenizer().encode(text)
    assert found != ours.encode(text)
    assert names(ours, path) == []
    assert "a space after each special token" in open_path(path).notes[0]
    if shutil.which("llama-tokenize"):
        command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
        assert found == json.loads(
            subprocess.check_output(command, input=text.encode(), stderr=subprocess.DEVNULL)
        )


@pytest.mark.parametrize(
    ("changes", "config"),
    [
        (lambda keys: {"add_space_prefix": False}, {}),
        (None, {"add_prefix_space": False}),
        (lambda keys: {"scores": [-score for score in keys["scores"]]}, {}),
        (lambda keys: {"token_type": [2, 1, 3, *keys["token_type"][3:]], "bos_token_id": 2}, {}),
    ],
    ids=["no leading space", "a leading space too many", "scores", "a control token is ordinary"],
)
def test_a_faulty_file_is_still_found(changes, config, trained, tmp_path):
    assert "tokenizer" in names(*convert(trained, tmp_path, changes, **config))
