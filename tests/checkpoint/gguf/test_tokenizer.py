import json
import shutil
import subprocess

import pytest
from support.gguf_writer import write_gguf
from support.tiny import open_path, write_checkpoint
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from gates.checkpoint import require_same_model
from gates.checkpoint.gguf.tokenizer import SPLITTINGS, gguf_tokenizer
from gates.common.errors import InputError

TEXT = (
    "  The fox's CamelCase isn't 1234567 or 3.14;\r\n\n\tdef f(x):  # WE'LL see a/b?/\n"
    "Grüße, 世界 🙂 <|end|> after<|turn|>the end   "
)
# A control token in DeepSeek's style, one that the file lacks, and a token that no merges lead to.
RARE = "<｜User｜>the<|endoftext|>\nzqzq"
CHAT = [{"role": "user", "content": TEXT}]


def test_tokens_and_template_equal_the_sources(original, tmp_path):
    source, converted = (
        open_path(path).tokenizer() for path in (original, write_gguf(original, tmp_path / "a"))
    )
    tokens = converted(TEXT).input_ids
    assert tokens == source(TEXT).input_ids
    assert converted.decode(tokens[1:]) == TEXT
    assert converted.apply_chat_template(CHAT) == source.apply_chat_template(CHAT)


def test_an_unknown_tokenizer_is_refused_but_its_file_may_be_a_candidate(original, tmp_path):
    converted = open_path(write_gguf(original, tmp_path / "a", pre="falcon"))
    require_same_model(open_path(original), converted)
    with pytest.raises(InputError, match=r"pre=falcon.*policy.checkpoint"):
        converted.tokenizer()


def test_sentencepiece_joins_the_best_score_first_and_falls_back_to_bytes():
    tokens = ["<unk>", "<s>", "</s>", "<0x21>", "▁", "a", "b", "c", "ab", "bc"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, 6] + [1] * 6}
    keys["scores"] = [0.0] * 8 + [-2.0, -1.0]
    tokenizer = gguf_tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, "test")
    assert [tokens[index] for index in tokenizer("abc!").input_ids] == ["<s>", "▁", "a", "bc", "<0x21>"]
    assert tokenizer.decode(tokenizer("ab c!").input_ids[1:]) == "ab c!"


def trained_vocabulary(sentencepiece):
    """Its merges cross every boundary in `TEXT`, so that a wrong split gives other tokens."""
    special = ["<|pad|>", "<|begin|>", "<|end|>", "<|turn|>", "<｜User｜>"]
    special += ["<unk>", "<s>", "</s>", "<|endoftext|>"] * sentencepiece  # A Phi-3 must have these.
    fallback = [f"<0x{byte:02X}>" for byte in range(256)] if sentencepiece else []
    tokenizer = Tokenizer(models.BPE())
    if sentencepiece:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = [] if sentencepiece else pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=999, special_tokens=special + fallback, initial_alphabet=alphabet
    )
    seen = TEXT.replace("世", "")
    tokenizer.train_from_iterator([seen[start : start + 3] for start in range(len(seen))], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get) + ["zqzq"] * (not sentencepiece)
    keys = {"tokens": tokens, "add_bos_token": None, "merges": [" ".join(pair) for pair in model["merges"]]}
    keys["token_type"] = [3 if token in special else 6 if token in fallback else 1 for token in tokens]
    if sentencepiece:
        keys["scores"] = [-float(rank) for rank in range(len(tokens))]
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp on the PATH")
@pytest.mark.parametrize("pre", ["default", "Phi-3", "gemma4", *SPLITTINGS])
def test_tokens_equal_llama_cpps(pre, tmp_path):
    metadata = trained_vocabulary(sentencepiece=pre not in SPLITTINGS) | {"general.name": pre}
    metadata["tokenizer.ggml.model"] = "gpt2" if pre in SPLITTINGS else pre if pre == "gemma4" else "llama"
    write_checkpoint(tmp_path, vocab_size=len(metadata["tokenizer.ggml.tokens"]))
    path = write_gguf(tmp_path, tmp_path / "a.gguf", pre=pre, metadata=metadata)
    command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    for text in (TEXT, RARE):
        output = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
        assert open_path(path).tokenizer()(text).input_ids == json.loads(output)
