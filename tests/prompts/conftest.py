import json
from types import SimpleNamespace

import pytest
from support.tiny import write_checkpoint
from transformers import AutoTokenizer

from gates.prompts import encode_prompts
from gates.settings.prompts import PromptSettings


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tokenizer(tokenizer_folder):
    return AutoTokenizer.from_pretrained(tokenizer_folder)


@pytest.fixture
def prompts_of(tokenizer, tmp_path):
    """Encodes records, a file's content, or with None a suite."""

    def prompts_of(content, name="a.jsonl", context=4096, new_tokens=4, **settings):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
            settings["file"] = str(tmp_path / name)
        model = SimpleNamespace(name="tiny", vocab_size=301, context=context, tokenizer=lambda: tokenizer)
        return encode_prompts(PromptSettings(**settings), model, new_tokens)

    return prompts_of
