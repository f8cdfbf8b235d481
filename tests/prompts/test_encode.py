import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from gates.common.errors import InputError
from gates.prompts import encode_prompts
from gates.settings.prompts import PromptSettings

SUITES = Path(__file__).parents[2] / "conf" / "prompts"
CONVERSATION = '[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]'


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "a.jsonl").write_text(content)
        return str(tmp_path / "a.jsonl")

    return write


def encode(tokenizer, new_tokens=4, context=4096, random=False, **settings):
    model = SimpleNamespace(name="tiny", vocab_size=301, context=context, random=random)
    model.tokenizer = lambda: tokenizer
    return [prompt.tokens for prompt in encode_prompts(PromptSettings(**settings), model, new_tokens)]


def test_the_template_is_applied_as_transformers_does(tokenizer, file):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    for given, settings in ((messages[1:], {"texts": ["Hi"]}), (messages, {"file": file(CONVERSATION)})):
        expected = tokenizer.apply_chat_template(given, add_generation_prompt=True, return_dict=False)
        assert encode(tokenizer, **settings) == [expected]


def test_the_start_token_is_never_doubled(tokenizer):
    plain = tokenizer.encode("Hi")
    assert plain[0] == tokenizer.bos_token_id
    assert encode(tokenizer, texts=["Hi", tokenizer.bos_token + "Hi"], chat=False) == [plain, plain]
    tokenizer.chat_template = "{{ bos_token }}{{ messages[0].content }}"
    assert encode(tokenizer, texts=["Hi"]) == [plain]
    tokenizer.chat_template = None
    assert encode(tokenizer, texts=["Hi"]) == [plain]


def test_a_template_sees_one_date_for_ever(tokenizer):
    tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }}"
    assert tokenizer.decode(encode(tokenizer, texts=["Hi"])[0]) == "2024-07-26"


def test_a_conversation_needs_a_template_that_takes_it(tokenizer, file):
    with pytest.raises(InputError, match=r"prompts\.chat=true"):
        encode(tokenizer, file=file(CONVERSATION), chat=False)
    tokenizer.chat_template = "{{ raise_exception('No system role') }}"
    with pytest.raises(InputError, match=r"entry 1: 'No system role"):
        encode(tokenizer, file=file(CONVERSATION))


def test_token_ids_are_taken_as_they_are(tokenizer, file):
    for each in (tokenizer, None):
        assert encode(each, file=file("[7, 300]\n[0]")) == [[7, 300], [0]]
        for wrong in (301, -1, 10**30):
            with pytest.raises(InputError, match=f"line 2 has the token id {wrong}, .* 0 to 300"):
                encode(each, file=file(f"[1]\n[{wrong}]"))


def test_only_random_weights_take_text_with_no_tokenizer():
    expected = [zlib.crc32(piece) % 301 for piece in (b"Hell", b"o")]
    assert encode(None, random=True, texts=["Hello"]) == [expected]
    with pytest.raises(InputError, match=r"no tokenizer.*token ids"):
        encode(None, texts=["Hello"])


def test_a_prompt_and_its_generation_must_fit_the_context(tokenizer, file):
    assert encode(None, new_tokens=7, context=10, file=file("[1, 2, 3]")) == [[1, 2, 3]]
    with pytest.raises(InputError, match=r"context of 10\..*max_new_tokens=7"):
        encode(None, new_tokens=8, context=10, file=file("[1, 2, 3]"))
    with pytest.raises(InputError, match="characters, far past the model's context of 10"):
        encode(tokenizer, context=10, texts=["a" * 2000])


@pytest.mark.parametrize(
    ("texts", "message"), [([], "no prompts"), (["Hi", " "], r"texts\[1\] is empty"), (["\ud83d"], "half of")]
)
def test_bad_texts(tokenizer, texts, message):
    with pytest.raises(InputError, match=message):
        encode(tokenizer, texts=texts)


def test_zero_tokens(tokenizer):
    tokenizer.chat_template = "{# nothing #}"
    with pytest.raises(InputError, match="zero tokens"):
        encode(tokenizer, texts=["Hi"])


def test_limit_takes_the_first_prompts():
    assert encode(None, random=True, texts=["a", "b", "c"], limit=2) == encode(
        None, random=True, texts=["a", "b"]
    )


def test_the_suites_have_their_lengths_and_share_no_prompt():
    default, large = (yaml.safe_load((SUITES / f"{name}.yaml").read_bytes()) for name in ("default", "large"))
    assert (len(default["texts"]), default["max_new_tokens"]) == (16, 64)
    assert (len(large["texts"]), large["max_new_tokens"]) == (64, 128)
    assert len({*default["texts"], *large["texts"]}) == 80
