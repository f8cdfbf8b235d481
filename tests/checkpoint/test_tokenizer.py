import io

import pytest
import sentencepiece
from support.tiny import CHAT_TEMPLATE, edit_json, open_path

TEXT = "the quick brown fox jumps over the lazy dog 12345"


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_folder_with_only_tokenizer_model(family, copy):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (copy / name).unlink()
    edit_json(copy / "config.json", model_type=family)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT]),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (copy / "tokenizer.model").write_bytes(model.getvalue())
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(TEXT + " é")
    assert open_path(copy).tokenizer().encode(TEXT + " é", add_special_tokens=False) == expected


def test_a_tekken_file_does_not_replace_the_tokenizer_and_its_template(original, copy):
    pytest.importorskip("mistral_common")
    edit_json(copy / "config.json", model_type="mistral")
    (copy / "tekken.json").write_text("{}")
    tokenizer = open_path(copy).tokenizer()
    assert tokenizer.chat_template == CHAT_TEMPLATE
    assert tokenizer.encode(TEXT) == open_path(original).tokenizer().encode(TEXT)
